"""Choose the scale s of a head's Laplace approximation, and the factor on its temperature.

The marginal likelihood's own scale is 1. Held-out rows choose both by their NLL. Training rows
cannot, so there the scale is only as large as is safe.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._core.distributions import has_classes, paired_normals, per_row, tempered
from .._core.targets import Targets
from .._program.program import Conditional
from ..network.likelihood import Likelihood
from ..prediction.batches import require_targets
from ..prediction.temperature import minimise
from .approximation import LOGIT_DRAWS, FunctionalVariance
from .widening import fisher_information, shifted, widened

_MOST_SCALARS = 2**25
"""So many numbers of the reference rows are kept."""
_SCALES_OF_CLASSES, _SCALES_OF_BANDS = (0.05, 2.0), (0.25, 3.0)
"""The range of s. A regression's band has to go on widening away from the data."""
_LOG_TEMPERATURE_REACH, _FIRST_LOG_SCALE_OF_CLASSES = 7.0, -0.7
_PRIOR_STRENGTH = 2.0
"""A log factor of 1 costs so many nats: a normal prior with a standard deviation of a half."""
_NLL_TOLERANCE, _SMALLEST_SCALE, _BISECTIONS = 0.01, 0.02, 5
_RISK, _TYPICAL_RATIO = 0.05, 0.3
"""Of a widening that no held-out row has checked: the most nats that it may cost a familiar row,
and the most variance that it may give a typical one, over the noise's."""


class Factors(NamedTuple):
    """What multiplies the ``temperature``, and the ``scale`` at the present one."""

    temperature: Tensor
    scale: float


class ReferenceBatch(NamedTuple):
    """One batch's ``draws`` for one head, and what s = 1 does to their centre.

    That is its variance, or for classes the shifts of the logits in each of some draws.
    """

    draws: Sequence[Conditional]
    effect: Tensor

    @classmethod
    def of(cls, draws: Sequence[Conditional], variance: FunctionalVariance) -> Self:
        if not has_classes(draws[0].distribution):
            return cls(draws, variance.diagonal())
        normals = paired_normals(LOGIT_DRAWS, variance.root.shape[-1], seed=0)
        return cls(draws, variance.shift(normals.to(variance.root)))

    @property
    def distribution(self) -> Distribution:
        return self.draws[0].distribution

    @property
    def targets(self) -> Targets:
        return require_targets(self.draws[0].targets)

    def counts(self) -> Tensor:
        """How often each target counts."""
        return self.targets.counted(self.effect.new_ones(self.distribution.batch_shape))

    def logit_draws(self, scale: float) -> Iterator[Conditional]:
        """A classifier's draws at that scale."""
        for shift in self.effect:
            distribution = shifted(self.distribution, scale * shift)
            yield Conditional(1 / len(self.effect), distribution, self.targets)

    def nll(self, temperature: Tensor | None, scale: Tensor) -> Tensor:
        """The total NLL, at that scale and with any such factor on the temperature."""
        y, scale = self.targets, scale.to(self.effect)

        def log_prob(distribution: Distribution) -> Tensor:
            if temperature is not None:
                distribution = tempered(distribution, temperature.to(self.effect))
            return y.log_prob(distribution)

        if has_classes(self.distribution):
            by_draw = log_prob(shifted(self.distribution, scale * self.effect))
            return -y.counted(by_draw.logsumexp(0) - math.log(len(by_draw))).sum().cpu()
        terms = [
            per_row(log_prob(widened(draw.distribution, scale**2 * self.effect)))
            + math.log(draw.weight)
            for draw in self.draws
            if draw.weight
        ]
        rows = torch.stack(terms).logsumexp(0)
        return -(rows if y.weights is None else rows * y.weights).sum().cpu()


Reference = Sequence[ReferenceBatch]


def has_room(reference: Reference) -> bool:
    return sum(len(batch.draws) * batch.effect.numel() for batch in reference) <= _MOST_SCALARS


def _mean_nll(reference: Reference) -> Callable[[Tensor | None, Tensor, Tensor | float], Tensor]:
    """The NLL for one target, as a function of the two factors and of a penalty on the total."""
    count = sum(float(batch.counts().sum()) for batch in reference)
    if not count:
        raise ValueError("Every target of the held-out rows is missing. Hold out others.")
    return lambda temperature, scale, penalty: (
        (
            sum((batch.nll(temperature, scale) for batch in reference), start=scale.new_zeros(()))
            + penalty
        )
        / count
    )


def best_factors(reference: Reference, head: Likelihood, *, widens: bool = True) -> Factors:
    """The factors that predict the rows best; or unless it ``widens``, the temperature's alone.

    Weak priors keep the marginal likelihood's scale, and keep a few easy labels from promising
    certainty. Each output of a regression has its own temperature, near the others'.
    """
    shape = head.temperature_shape(reference[0].distribution.batch_shape)
    nll, is_classifier = _mean_nll(reference), has_classes(reference[0].distribution)

    def loss(log_factors: Tensor) -> Tensor:
        own, log_scale = log_factors[:-1].view(shape), log_factors[-1]
        squares = (own if is_classifier else own - own.mean()).square().sum() + log_scale.square()
        temperature = own.exp() if head.tempers else None
        return nll(temperature, log_scale.exp() * widens, _PRIOR_STRENGTH * squares)

    reach, count = _LOG_TEMPERATURE_REACH if head.tempers else 0.0, math.prod(shape)
    low, high = map(math.log, _SCALES_OF_CLASSES if is_classifier else _SCALES_OF_BANDS)
    start = [*[0.0] * count, _FIRST_LOG_SCALE_OF_CLASSES if is_classifier else 0.0]
    best = minimise(loss, start, [*[(-reach, reach)] * count, (low, high)]).exp()
    return Factors(best[:-1].view(shape), float(best[-1]))


def largest_scale_within_tolerance(reference: Reference) -> float:
    """The largest scale, up to 1, that costs the training rows' labels next to nothing.

    The marginal likelihood's own leaves a classifier that fits them closely far too unsure.
    """
    mean_nll = _mean_nll(reference)

    def nll(scale: float) -> Tensor:
        return mean_nll(None, torch.tensor(scale, device="cpu"), 0.0)

    allowed, low, high = nll(0.0) + _NLL_TOLERANCE, math.log(_SMALLEST_SCALE), 0.0
    if nll(1.0) <= allowed:
        return 1.0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if nll(math.exp(middle)) <= allowed else (low, middle)
    return math.exp(low)


def variance_ratios(reference: Reference) -> tuple[Tensor, Tensor]:
    """Each target's share of the rows' weight, and its functional variance over its noise's."""
    counts = torch.cat([batch.counts().flatten() for batch in reference])
    ratios = [
        (batch.effect * fisher_information(batch.distribution)).flatten() for batch in reference
    ]
    return counts / counts.sum(), torch.cat(ratios)


def variance_preserving_factors(
    reference: Reference, tempers: bool, leverage: float, left_out: Tensor | None
) -> Factors:
    """The factors that leave a familiar row's predictive variance as it is, on average.

    The rows are training rows, whose mean ``leverage`` should be the effective parameters for each
    target. A new row's is larger, as those of rows ``left_out`` show. If they are given, the scale
    is also kept so small that it would cost little to be wrong.
    """
    shares, ratios = variance_ratios(reference)
    if left_out is None or not len(left_out):
        square = min(1.0, leverage / max(float(shares @ ratios), 1e-30))
        ratios = ratios / (1 - leverage)
    else:
        usual = max(float(ratios[shares > 0].median()), float(left_out.median()), 1e-30)
        ratios = left_out * (usual / max(float(left_out.median()), 1e-30))
        shares = torch.ones_like(ratios) / len(ratios)
        square = min(1.0, (_TYPICAL_RATIO if tempers else leverage) / usual)
        while _risk(shares, 1 + square * ratios) > _RISK:
            square /= 2**0.5
    noise = float(shares @ (1 / (1 + square * ratios)))
    return Factors(
        torch.tensor(math.sqrt(noise) if tempers else 1.0, device="cpu"), math.sqrt(square)
    )


def _risk(shares: Tensor, widening: Tensor) -> Tensor:
    """The log-likelihood lost if the variances grow by ``widening`` and the errors do not."""
    return (shares @ widening.log() + (shares @ widening**-1).log()) / 2
