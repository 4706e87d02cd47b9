"""The label formats: a module for each, behind the table in `supported.py`."""
