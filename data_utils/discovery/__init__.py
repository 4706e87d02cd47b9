"""Finding files: which are there, which belong together, and which split they are in."""
