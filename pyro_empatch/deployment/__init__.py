"""Serving a fit: as one plain module, or as its mean network."""

from .exporting import Served, export
from .mean_network import one_pass

__all__ = ["Served", "export", "one_pass"]
