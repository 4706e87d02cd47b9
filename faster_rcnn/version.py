"""The release, for `--version` and the package's metadata."""

__version__ = "0.3.0"
