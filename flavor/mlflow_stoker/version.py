"""The release's version, which any layer may import."""

__version__ = "0.3.0"
