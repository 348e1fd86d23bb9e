"""How far ahead a forecast's rows lie, and draws whose errors persist from one date to the next."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_UNITS_A_SPAN = 5


class Horizon(NamedTuple):
    """Measures how far a ``column`` of times lies past its fitted ``end``, in a ``unit``."""

    column: Hashable
    end: float
    unit: float

    @classmethod
    def of(cls, column: Hashable, times: np.ndarray) -> "Horizon":
        return cls(column, float(times.max()), float(np.ptp(times)) / _UNITS_A_SPAN)

    def ahead(self, times: np.ndarray) -> np.ndarray:
        return ((times - self.end) / self.unit).clip(0)


def persistent(draws: Tensor, ahead: Tensor, shares: Tensor, walk: Tensor, drift: Tensor) -> Tensor:
    """Each row's independent ``draws`` [n, rows, targets], reordered so that they follow paths.

    They take the ranks of normal ones, whose variance has those ``shares`` from a random walk and
    a random drift. So each row keeps its own distribution (Schefzik, Thorarinsdottir and Gneiting,
    2013).
    """
    times, places = ahead.unique(return_inverse=True)
    times, gaps = times[:, None], times.diff(prepend=times.new_zeros(1))[:, None]
    steps = (walk * gaps).sqrt() * draws.new_empty(len(draws), len(times), len(walk)).normal_()
    paths = steps.cumsum(1) + times * drift.sqrt() * torch.randn_like(draws[:, :1])
    paths = paths / ((walk + drift * times) * times).sqrt().clamp_min(1e-300)
    normals = shares.sqrt() * paths[:, places] + (1 - shares).sqrt() * torch.randn_like(draws)
    return draws.sort(0).values.gather(0, normals.argsort(0).argsort(0))
