"""Choose a head's noise or temperature, and the size of its spread."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from ..._core.distributions import per_row, tempered
from ..._core.targets import Targets
from ..._core.widening import has_classes, information_of, shifted, widened
from ...network.doubt import Spread
from ...prediction.plan import LOGIT_DRAWS, logit_normals

Draws = Sequence[tuple[float, Distribution]]
_MOST_SCALARS, _HARMLESS = 2**25, 0.01
_RISK, _TYPICAL = 0.05, 0.3
"""Of a widening that no held-out row has checked: the most nats that it may cost a familiar row,
and the most variance that it may give a typical one, over the noise's."""
_SIZES = {True: (0.05, 2.0), False: (0.25, 3.0)}
"""The range of the spread's size, by whether there are classes. A band has to go on widening."""


def minimise(
    loss: Callable[[Tensor], Tensor], start: Sequence[float], bounds: Sequence[tuple[float, float]]
) -> list[float]:
    """The few numbers, within their ``bounds``, at which the ``loss`` is least."""
    from scipy.optimize import minimize

    def value_and_slope(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            found = loss(given := torch.tensor(point, device="cpu", requires_grad=True))
            return float(found.detach()), torch.autograd.grad(found, given)[0].numpy()

    options = {"ftol": 1e-5, "gtol": 1e-4, "maxfun": 60}
    return minimize(value_and_slope, start, jac=True, bounds=bounds, options=options).x.tolist()


@dataclass
class Tuning:
    """One head's reference rows: for each batch the draws, the targets, and the centre's spread.

    That is its variance, or for classes the shifts of the logits. The head ``tempers`` if it has a
    temperature.
    """

    tempers: bool
    batches: list[tuple[Draws, Targets, Tensor]] = field(default_factory=list)

    @property
    def classes(self) -> bool:
        return has_classes(self.batches[0][0][0][1])

    def add(self, draws: Draws, y: Targets, spread: Spread) -> None:
        if sum(len(each) * extra.numel() for each, _, extra in self.batches) > _MOST_SCALARS:
            return
        if has_classes(draws[0][1]):
            width = spread.root.shape[-1]
            normals = torch.stack(list(logit_normals(LOGIT_DRAWS, width, 0))).to(spread.root)
            self.batches.append((draws, y, spread.shift(normals)))
        else:
            self.batches.append((draws, y, spread.variance()))

    def _nll(self, factor: Tensor, size: Tensor) -> Tensor:
        total = factor.new_zeros(())
        for draws, y, extra in self.batches:
            t, s = factor.to(extra), size.to(extra)
            if self.classes:
                each = y.log_prob(tempered(shifted(draws[0][1], s * extra), t))
                total = total - y.counted(each.logsumexp(0) - math.log(len(each))).sum().cpu()
                continue
            wide = ((w, widened(d, s**2 * extra)) for w, d in draws if w)
            rows = torch.stack(
                [
                    per_row(y.log_prob(tempered(d, t) if self.tempers else d)) + math.log(w)
                    for w, d in wide
                ]
            ).logsumexp(0)
            total = total - (rows if y.weights is None else rows * y.weights).sum().cpu()
        return total

    def _counts(self) -> list[Tensor]:
        ones = (extra.new_ones(draws[0][1].batch_shape) for draws, _, extra in self.batches)
        return [y.counted(each) for each, (_, y, _) in zip(ones, self.batches, strict=True)]

    def best(self, *, spread: bool = True) -> tuple[float, float]:
        """The factor on the temperature and the size that predict best; or the factor alone.

        Weak priors keep the evidence's size, and keep a few easy labels from promising certainty.
        """
        count = sum(float(each.sum()) for each in self._counts())
        if not count:
            raise ValueError("Every target of the held-out rows is missing. Hold out others.")

        def loss(point: Tensor) -> Tensor:
            prior = 2 * point[1] ** 2 + 2 * self.classes * point[0] ** 2
            return (self._nll(point[0].exp(), point[1].exp() * spread) + prior) / count

        low, high = map(math.log, _SIZES[self.classes])
        bounds = [(-7.0 * self.tempers, 7.0 * self.tempers), (low, high)]
        factor, size = map(math.exp, minimise(loss, [0.0, -0.7 * self.classes], bounds))
        return factor, size

    def harmless(self) -> float:
        """The largest size, up to 1, that costs the training rows' labels next to nothing.

        The evidence's own size leaves a classifier that fits them closely far too unsure.
        """
        count, one = sum(float(each.sum()) for each in self._counts()), torch.ones((), device="cpu")
        allowed, low, high = self._nll(one, 0 * one) + _HARMLESS * count, math.log(0.02), 0.0
        if self._nll(one, one) <= allowed:
            return 1.0
        for _ in range(5):
            middle = (low + high) / 2
            fits = self._nll(one, math.exp(middle) * one) <= allowed
            low, high = (middle, high) if fits else (low, middle)
        return math.exp(low)

    def as_before(self, share: float, left_out: Tensor | None) -> tuple[float, float]:
        """The factor and the size that leave a familiar row's variance as it is, on average.

        The rows are training rows, whose mean leverage should be the ``share`` of effective
        parameters for each target. A new row's is larger, as those of rows ``left_out`` show. If
        they are given, the size is also kept so small that it would cost little to be wrong.
        """
        counts = torch.cat([each.flatten() for each in self._counts()])
        ratios = torch.cat([(v * information_of(d[0][1])).flatten() for d, _, v in self.batches])
        counts = counts / counts.sum()
        if left_out is None or not len(left_out):
            variance = min(1.0, share / max(float(counts @ ratios), 1e-30))
            ratios = ratios / (1 - share)
        else:
            usual = max(float(ratios[counts > 0].median()), float(left_out.median()), 1e-30)
            ratios = left_out * (usual / max(float(left_out.median()), 1e-30))
            counts = torch.ones_like(ratios) / len(ratios)
            variance = min(1.0, (_TYPICAL if self.tempers else share) / usual)
            # Twice the log-likelihood that is lost if the errors do not grow with the leverage.
            while counts @ (w := 1 + variance * ratios).log() + (counts @ w**-1).log() > 2 * _RISK:
                variance /= 2**0.5
        kept = float(counts @ (1 / (1 + variance * ratios)))
        return math.sqrt(kept) if self.tempers else 1.0, math.sqrt(variance)
