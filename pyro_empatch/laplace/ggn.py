"""Where the generalised Gauss-Newton matrix is summed: GGN = Σ_n J_nᵀ Λ_n J_n.

J is the Jacobian of a row's *centre*: its logits, its mean, or the logarithm of a positive mean. Λ
is the likelihood's Fisher information in that centre. A *block* is one layer's weights.

The sum is kept on the CPU in double precision, in memory that does not grow with the rows: as a
Kronecker product for each block, or as its leading directions. Its eigenvalues are in units of each
block's typical weight.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution

from .._core.precision import without_autocast
from .covariance import CovarianceFactor, KroneckerFactor, LowRankFactor
from .jacobians import JacobianFactors, Jacobians, in_chunks
from .linearisation import Route
from .widening import fisher_information

_FEWEST_MERGED = 64
"""The low-rank sum takes in at least so many new rows at a time."""
_LEAST_LEFT = 0.05
_NEGLIGIBLE = 0.01
"""A direction whose curvature is below this share of the prior's precision is dropped."""


class GGN:
    """A running sum, for blocks whose weights have the root mean squares ``units``."""

    def __init__(self, units: Sequence[float]) -> None:
        self.units = list(units)

    @without_autocast
    def add_batch(
        self, route: Route, jacobians: Jacobians, distribution: Distribution, counts: Tensor
    ) -> None:
        """Add rows that predict this ``distribution``, whose targets each count so many times."""
        if isinstance(distribution, Categorical):
            information = distribution.probs  # Λ = diag(p) − p pᵀ
        else:
            information = (fisher_information(distribution) * counts).to(jacobians[0].inputs)
        sums = (factors.inputs.sum() for factors in jacobians)
        if not all(tensor.isfinite().all() for tensor in (information, *sums)):
            raise FloatingPointError(
                "The network's output is not finite although the data are. Check its weights, and "
                "the scale of the inputs."
            )
        label_counts = counts if isinstance(distribution, Categorical) else None
        if route != "backward":
            information = information.flatten(2).mT if route == "transposed" else information
            self._add_output_layer(jacobians[0].inputs.flatten(0, 1), information, label_counts)
            return
        diagonal = information.reshape(len(information), -1).T[:, :, None, None]
        if label_counts is not None:  # The Jacobians of log probabilities are centred already.
            diagonal = diagonal * label_counts[:, None, None]
        self._add([JacobianFactors(a, g * diagonal.sqrt()) for a, g in jacobians])

    def _add(self, weighted: Jacobians) -> None:
        """Add Σ JᵀJ, for Jacobians that have been multiplied by the root of Λ."""
        raise NotImplementedError

    def _add_output_layer(self, inputs: Tensor, information: Tensor, labels: Tensor | None) -> None:
        """Add Σ Λ ⊗ a aᵀ for one layer's ``inputs`` a. ``labels`` are a categorical's counts."""
        raise NotImplementedError

    def eigenvalues(self) -> Tensor:
        """Those of the whole sum. Nothing may be added afterwards."""
        raise NotImplementedError

    def covariance(self, precision: float) -> CovarianceFactor:
        """The posterior's covariance, for a prior of that ``precision`` in these units."""
        raise NotImplementedError

    def leave_one_out(self, precision: float) -> Tensor | None:
        """Some rows' functional variance over their noise's, had each been left out; if known."""
        return None

    def left_out_variance(
        self, precision: float, jacobians: Jacobians, variance: Tensor, information: Tensor
    ) -> Tensor:
        """What the ``variance`` of summed rows' centres would be without each's ``information``."""
        return variance / (1 - information * variance).clamp_min(_LEAST_LEFT)

    def _priors(self, precision: float) -> dict[str, Tensor]:
        units = torch.tensor(self.units, dtype=torch.float64, device="cpu")
        return {"priors": units / precision**0.5}


class LowRankGGN(GGN):
    """The ``rank`` leading directions, by an incremental singular value decomposition."""

    def __init__(self, units: Sequence[float], rank: int) -> None:
        super().__init__(units)
        self.rank = rank
        self._kept: list[Tensor] = []
        self._waiting: list[Tensor] = []
        self._latest: tuple[Tensor, Tensor] | None = None

    def _add(self, weighted: Jacobians) -> None:
        step = max(self.rank, _FEWEST_MERGED)
        for chunk in in_chunks(weighted):
            for rows in self._in_units(chunk).flatten(0, 1).split(step):
                self._waiting.append(rows.cpu().double())
                if sum(map(len, self._waiting)) >= step:
                    self._merge()

    @without_autocast
    def _in_units(self, jacobians: Jacobians) -> Tensor:
        pairs = zip(jacobians, self.units, strict=True)
        return torch.cat([factors.jacobian() * unit for factors, unit in pairs], 2)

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

    def leave_one_out(self, precision: float) -> Tensor:
        """h / (1 − h), for the leverages h of the rows that were merged last."""
        assert self._latest is not None
        values, shares = self._latest
        return (1 / (shares @ (precision / (values + precision))).clamp_min(1e-12) - 1).clamp_min(0)

    def left_out_variance(
        self, precision: float, jacobians: Jacobians, variance: Tensor, information: Tensor
    ) -> Tensor:
        """By Woodbury's identity, once a row is taken out of each kept direction as well.

        Those have turned towards their own rows, and so leave more of a new row to the prior.
        """
        values, parts = self.eigenvalues().clamp_min(1e-150), []
        by_direction = torch.stack(
            [values, values / (values + precision), 1 / (values + precision)]
        )
        for chunk in in_chunks(jacobians):  # A leverage of nearly 1 needs double precision.
            rows = self._in_units(chunk).cpu().double()
            shares = (rows @ self._kept[0].T / values).square()
            parts.append(torch.cat([rows.square().sum(2, True), shares @ by_direction.T], 2))
        sums = torch.cat(parts, 1).permute(2, 1, 0).reshape(4, *variance.shape)
        whole, inside, leverage, slack = sums * information.cpu().double()
        outside, free = (
            (whole - inside).clamp_min(0),
            (1 - leverage - precision * slack).clamp_min(1e-9),
        )
        ratio = (outside * (1 / precision - slack) + leverage * free) / (
            (1 - leverage).clamp_min(1e-12) * free + outside * slack
        )
        return (ratio.to(variance) / information).where(information > 0, variance)

    def covariance(self, precision: float) -> CovarianceFactor:
        values = self.eigenvalues()
        kept = values >= min(_NEGLIGIBLE * precision, float(values.max()))
        basis = self._kept[0][kept] / values[kept, None].sqrt().clamp_min(1e-150)
        shrink = (1 + values[kept] / precision).rsqrt()
        return LowRankFactor(self._priors(precision) | {"basis": basis, "shrink": shrink})


class KFAC(GGN):
    """Each block's Σ G ⊗ A as one Kronecker product (Martens and Grosse, 2015).

    The two factors are weighted so that the product has the same partial traces as the sum.
    """

    def __init__(self, units: Sequence[float]) -> None:
        super().__init__(units)
        self._sums: dict[int, tuple[Tensor, Tensor]] = {}
        self._eigenbasis: dict[str, Tensor] = {}

    def _add(self, weighted: Jacobians) -> None:
        for b, (inputs, gradients) in enumerate(weighted):
            rows = (gradients * inputs.norm(dim=2, keepdim=True)).flatten(0, 2)
            self._add_block(b, rows.T @ rows, inputs.flatten(0, 1), gradients.square().sum((0, 3)))

    def _add_output_layer(self, inputs: Tensor, information: Tensor, labels: Tensor | None) -> None:
        information = information.reshape(len(inputs), -1)
        weighted = information * inputs.square().sum(1, keepdim=True)
        if labels is None:
            self._add_block(0, weighted.sum(0).diag(), inputs, information.sum(1))
            return
        probs, weighted = information, weighted * labels.view(-1, 1)
        traces = (probs * (1 - probs)).sum(1) * labels.flatten()
        self._add_block(0, weighted.sum(0).diag() - weighted.T @ probs, inputs, traces)

    def _add_block(self, b: int, left: Tensor, inputs: Tensor, traces: Tensor) -> None:
        """Add Σ ‖a‖² G as ``left``, for the ``inputs`` a [n, I], whose G have these ``traces``."""
        right = inputs.T @ (inputs * traces.reshape(-1, 1))
        left_sum, right_sum = self._sums.get(b, (0, 0))
        self._sums[b] = left_sum + left.cpu().double(), right_sum + right.cpu().double()

    def eigenvalues(self) -> Tensor:
        basis, products = self._eigenbasis, []
        for b, (left, right) in self._sums.items():
            for side, matrix in (("left", left / left.trace().clamp_min(1e-300)), ("right", right)):
                values, basis[f"{side}{b}"] = torch.linalg.eigh(matrix)
                basis[f"{side}_values{b}"] = values.clamp_min(0)
            product = torch.outer(basis[f"left_values{b}"], basis[f"right_values{b}"])
            products.append(product.flatten() * self.units[b] ** 2)
        return torch.cat(products)

    def covariance(self, precision: float) -> CovarianceFactor:
        return KroneckerFactor(self._priors(precision) | self._eigenbasis)
