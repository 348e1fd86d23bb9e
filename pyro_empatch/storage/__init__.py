"""Saved state: one versioned safetensors file. ``docs/files.md`` describes the format."""

from ._api import load, save

__all__ = ["load", "save"]
