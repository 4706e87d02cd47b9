"""Quicker ways to compute the very same detector, attached to a built model by `acceleration.accelerate`.

Nothing here is needed to understand the detector: this package imports the model's files, and they never import it.
"""
