"""Weights files: the checkpoint's schema, other people's files, downloads, and a new model's first weights."""
