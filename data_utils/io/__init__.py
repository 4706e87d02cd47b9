"""Reading and writing files safely: size limits, the scan cache, whole files, and names that are free."""
