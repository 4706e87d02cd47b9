"""Measurements. Each module is a script."""
