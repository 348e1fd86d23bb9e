"""Saved state: one versioned safetensors file. ``docs/files.md`` describes the format."""

from .packing import load, save

__all__ = ["load", "save"]
