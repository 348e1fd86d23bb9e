"""Sum the Gauss-Newton curvature Σ JᵀJ over batches, in memory that does not grow with them.

Every Jacobian comes multiplied by the root of its targets' Fisher information. The sums are kept
on the CPU in double precision, in units of each block's typical weight.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .scales import Factors, Kronecker, LowRank, Scale

_FEWEST_MERGED, _NEGLIGIBLE = 64, 0.01
_HALVINGS, _WIDER = 5, 1.05


class Curvature:
    """The curvature of blocks whose weights have the root mean squares ``units``."""

    def __init__(self, units: Sequence[float]) -> None:
        self.units = list(units)

    def add(self, factors: Sequence[Factors]) -> None:
        raise NotImplementedError

    def eigenvalues(self) -> Tensor:
        """Those of the whole sum. Nothing may be added afterwards."""
        raise NotImplementedError

    def scale(self, precision: float) -> Scale:
        """The posterior's scale, for a prior of that ``precision`` in these units."""
        raise NotImplementedError

    def left_out(self, precision: float) -> Tensor | None:
        """Some rows' variance over their noise's, had each been left out of the sum; if known."""
        return None

    def weakened(self, precision: float) -> float:
        """A smaller precision, as far as that is known to leave the bands on the data alone."""
        if (usual := self.left_out(precision)) is None:
            return precision
        for _ in range(_HALVINGS):
            wider = self.left_out(precision / 2)
            if wider is None or not (1 + wider).sqrt().mean() <= _WIDER * (1 + usual).sqrt().mean():
                break
            precision /= 2
        return precision

    def _prior(self, precision: float) -> dict[str, Tensor]:
        priors = torch.tensor(self.units, dtype=torch.float64, device="cpu") / precision**0.5
        return {"size": priors.new_ones(()), "priors": priors}


class Sketch(Curvature):
    """The ``rank`` leading directions, by a singular value decomposition that is updated."""

    def __init__(self, units: Sequence[float], rank: int) -> None:
        super().__init__(units)
        self.rank, self._kept, self._waiting = rank, list[Tensor](), list[Tensor]()
        self._latest: tuple[Tensor, Tensor] | None = None

    def add(self, factors: Sequence[Factors]) -> None:
        parts = [each.jacobian() * unit for each, unit in zip(factors, self.units, strict=True)]
        step = max(self.rank, _FEWEST_MERGED)
        for rows in torch.cat(parts, 2).flatten(0, 1).split(step):
            self._waiting.append(_precise(rows))
            if sum(map(len, self._waiting)) >= step:
                self._merge()

    def _merge(self) -> None:
        rows = torch.cat(self._kept + self._waiting)
        values, vectors = torch.linalg.eigh(rows @ rows.T)
        count = min(max(int((values > 1e-13 * values[-1]).sum()), 1), self.rank)
        new = sum(map(len, self._waiting))
        if self._latest is None or 2 * new >= _FEWEST_MERGED:
            self._latest = values.clamp_min(0), vectors[-new:][rows[-new:].any(1)].square()
        self._kept, self._waiting = [vectors[:, -count:].T @ rows], []

    def eigenvalues(self) -> Tensor:
        if self._waiting:
            self._merge()
        return self._kept[0].square().sum(1)

    def left_out(self, precision: float) -> Tensor:
        assert self._latest is not None
        values, shares = self._latest
        return (1 / (shares @ (precision / (values + precision))).clamp_min(1e-12) - 1).clamp_min(0)

    def scale(self, precision: float) -> Scale:
        values = self.eigenvalues()
        kept = values >= min(_NEGLIGIBLE * precision, float(values.max()))
        basis = self._kept[0][kept] / values[kept, None].sqrt().clamp_min(1e-150)
        shrink = (1 + values[kept] / precision).rsqrt()
        return LowRank(self._prior(precision) | {"basis": basis, "shrink": shrink})


class Products(Curvature):
    """Each block's Σ G ⊗ A as one Kronecker product that has the same partial traces."""

    def __init__(self, units: Sequence[float]) -> None:
        super().__init__(units)
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        self._axes: dict[str, Tensor] = {}

    def add(self, factors: Sequence[Factors]) -> None:
        for b, (inputs, gradients) in enumerate(factors):
            rows = (gradients * inputs.norm(dim=2, keepdim=True)).flatten(0, 2)
            self.add_block(b, rows.T @ rows, inputs.flatten(0, 1), gradients.square().sum((0, 3)))

    def add_block(self, b: int, left: Tensor, inputs: Tensor, traces: Tensor) -> None:
        """Add Σ ‖a‖² G as ``left``, for the ``inputs`` a [n, I], whose G have these ``traces``."""
        right = inputs.T @ (inputs * traces.reshape(-1, 1))
        before = self._sums.get(b, (0, 0))
        self._sums[b] = before[0] + _precise(left), before[1] + _precise(right)

    def eigenvalues(self) -> Tensor:
        found = []
        for b, (left, right) in self._sums.items():
            for side, matrix in (("left", left / left.trace().clamp_min(1e-300)), ("right", right)):
                values, self._axes[f"{side}{b}"] = torch.linalg.eigh(matrix)
                self._axes[f"{side}_values{b}"] = values.clamp_min(0)
            rows, columns = (self._axes[f"{side}_values{b}"] for side in ("left", "right"))
            found.append(torch.outer(rows, columns).flatten() * self.units[b] ** 2)
        return torch.cat(found)

    def scale(self, precision: float) -> Scale:
        return Kronecker(self._prior(precision) | self._axes)


def best_precision(values: Tensor, weights: int, targets: float = math.inf) -> float:
    """The prior's precision λ that maximises the evidence, for a curvature of these eigenvalues.

    It solves λ ‖θ‖² = γ (MacKay, 1992). In a block's own units, ‖θ‖² counts the ``weights``. Noise
    that was fitted to so many training ``targets`` is too small by the share that γ takes of them.
    """
    values, low, high = values.float(), -30.0, 10.0
    for _ in range(12):
        precision = 2.0 ** (middle := (low + high) / 2)
        used = effective_parameters(values, precision)
        weak = precision * weights * max(1 - used / targets, 0.1) < used
        low, high = (middle, high) if weak else (low, middle)
    return precision


def effective_parameters(values: Tensor, precision: float) -> float:
    """γ = Σ e / (e + λ): how many directions the data decide, rather than the prior."""
    return float((values / (values + precision)).sum())


def _precise(tensor: Tensor) -> Tensor:
    return tensor.cpu().double()
