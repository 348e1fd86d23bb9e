"""Serving a fit: as one plain module, or as its mean network."""

from .exporting import export
from .mean_network import one_pass

__all__ = ["export", "one_pass"]
