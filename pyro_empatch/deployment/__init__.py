"""A fit as a plain module, and as a single pass."""

from ._export import export
from ._one_pass import one_pass

__all__ = ["export", "one_pass"]
