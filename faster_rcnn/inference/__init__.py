"""The parts behind `Detector` and `predict`."""
