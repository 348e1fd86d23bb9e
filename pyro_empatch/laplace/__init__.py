"""The linearised Laplace approximation, and the out-of-distribution score that shares its pass.

``approximation.py`` has the result, ``ggn.py`` sums the curvature, and ``fitting.py`` goes from
rows to the result. ``retrofit`` and ``measure_doubt`` are its two entrances.
"""

from .measuring import measure_doubt
from .retrofitting import retrofit

__all__ = ["measure_doubt", "retrofit"]
