"""What held-out rows say about a fit's confidence. It holds one draw of one batch at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .._data import Batch, Batches
from .._model import Likelihood, Loss
from .._predictive import (
    Targets,
    cdf_of,
    class_log_probs,
    conformal_quantile,
    leading,
    per_row,
    tempered,
)
from .draws import Draws, require_targets
from .fit import Fit, Plan
from .running import Sample

_GRID = np.sinh(np.linspace(-2.63, 2.63, 45))
"""Logarithms of factors from 1/1000 to 1000, closest near 1."""
Each = Iterator[tuple[Tensor, Distribution, Targets]]
"""For one batch, each draw's weight on each row, and its distribution."""


class Score(NamedTuple):
    """The ``nll`` of each of so many ``targets``. It is ``from_zero`` if a perfect fit's is 0."""

    nll: float
    targets: int
    from_zero: bool
    temperature: float

    def gap_to(self, better: "Score") -> float:
        """The share of this error that ``better`` lacks, from 0 to 1.

        A density's NLL has no zero, so its difference is read as a normal's would be: as half the
        relative excess of the squared errors.
        """
        excess = max(self.nll - better.nll, 0)
        if not self.from_zero:
            return 1 - 1 / (1 + 2 * excess)
        return excess / self.nll if excess and better.nll >= 0 else 0.0


@dataclass
class HeldOut:
    """``allowed`` says which rows a draw may predict. Factors multiply the present temperature."""

    fit: Fit
    batches: Batches
    num_samples: int | None
    site: str | None = None
    allowed: Callable[[Sample, Batch], Tensor] | None = None

    def _passes(self) -> Iterator[Each]:
        draws = Draws(self.fit, self.num_samples, Plan(0))

        def each(batch: Batch) -> Each:
            for sample, distribution, y in draws.distributions(batch.args, self.site):
                targets = require_targets(y)
                weights = torch.full((len(targets.values),), sample.weight, device="cpu")
                if self.allowed is not None:
                    weights = weights * self.allowed(sample, batch).cpu()
                yield weights.to(targets.values.device), distribution, targets

        return map(each, self.batches.epoch())

    def likeliest(self) -> tuple[float, float]:
        """The best factor, and the total NLL there.

        One more label, a runner-up, keeps a few easy rows from promising certainty.
        """
        from scipy.interpolate import CubicSpline
        from scipy.optimize import minimize_scalar

        totals = sum(
            map(_profile, self._passes()),
            torch.zeros(3, len(_GRID), dtype=torch.float64, device="cpu"),
        )
        own, rivals, (count, *_) = totals.numpy()
        if not count:
            raise ValueError("No row has a target and is out of bag for some component.")
        nll = -own - rivals / (count + 1)
        near = slice(max(int(nll.argmin()) - 3, 0), int(nll.argmin()) + 4)
        curve, bounds = CubicSpline(_GRID[near], nll[near]), _GRID[near][[0, -1]]
        best = minimize_scalar(curve, bounds=bounds, method="bounded")
        return math.exp(best.x), float(best.fun)

    def covering(self, coverage: float, head: Likelihood) -> Tensor:
        """For each output, the factor at which a new target is covered with that probability."""
        needed = [_least_factors(list(each), coverage) for each in self._passes()]
        axis = head.output_axis(needed[0].shape)
        columns = (own[..., None] if axis is None else own.movedim(axis, -1) for own in needed)
        factors = conformal_quantile(torch.cat([own.flatten(0, -2) for own in columns]), coverage)
        if (factors.abs() > _GRID[-1] - 1e-3).any():
            raise ValueError(
                f"No noise scale gives a coverage of {coverage}: the draws' disagreement alone "
                "covers more, or the fit is far off. Leave coverage out, to maximise likelihood."
            )
        return factors.exp().view(() if axis is None else (-1, *[1] * (needed[0].dim() - axis - 1)))

    def score(self, *, tempered: bool = False) -> Score:
        """The draws' mean NLL for one target; or, ``tempered``, their mixture's at its best."""
        assert self.fit.lifted is not None
        heads = self.fit.lifted.likelihood.heads()
        head, total, mass, count = heads[self.site or next(iter(heads))], 0.0, 0.0, 0
        for each in self._passes():
            for weights, distribution, y in each:
                if isinstance(head, Loss):
                    terms = head.log_likelihood(distribution, y)
                else:
                    terms = y.counted(y.log_prob(distribution))
                counts = y.counted(torch.ones_like(terms))
                total -= float((weights * per_row(terms)).sum())
                mass += float((weights * per_row(counts)).sum())
            count += int((counts > 0).sum())
        temperature = 1.0
        if tempered and head.tempers and count:
            temperature, total = self.likeliest()
        from_zero = isinstance(head, Loss) or class_log_probs(distribution) is not None
        return Score(total / mass if count else 0.0, count, from_zero, temperature)


def _profile(each: Each) -> Tensor:
    """At each factor: the targets' total log density, the runners-up's, and how many there are."""
    total = mass = picks = None
    for weights, distribution, y in each:
        log_probs = class_log_probs(distribution)
        if log_probs is None:
            terms = [per_row(y.log_prob(tempered(distribution, f))) for f in np.exp(_GRID).tolist()]
        else:
            picks = _label_and_rival(log_probs, y) if picks is None and not y.soft else picks
            cooled = ((log_probs / f).log_softmax(-1) for f in np.exp(_GRID).tolist())
            terms = [own if picks is None else own.gather(-1, picks) for own in cooled]
        term = torch.stack(terms) + leading(weights.log(), terms[0])
        total = term if total is None else torch.logaddexp(total, term)
        mass = weights if mass is None else mass + weights
    assert total is not None and mass is not None
    usable = leading(mass > 0, total[0])
    total = (total - leading(mass.log(), total[0])).where(usable, 0)
    counts = y.counted(torch.ones(distribution.batch_shape, device=mass.device))
    if log_probs is None:
        counts = counts.reshape(len(counts), -1).amax(1)
        own, rivals = total, torch.zeros_like(total)
    elif picks is None:
        soft = (
            y.values
            if y.values.dim() == log_probs.dim()
            else torch.stack([1 - y.values, y.values], -1)
        )
        own, rivals = (total * soft).sum(-1), torch.zeros_like(total[..., 0])
    else:
        own, rivals = total.unbind(-1)
    counts = counts * leading(mass > 0, counts)
    sums = [(part * counts).flatten(1).cpu().double().sum(1) for part in (own, rivals)]
    return torch.stack([*sums, counts.sum().cpu().double().expand(len(_GRID))])


def _label_and_rival(log_probs: Tensor, y: Targets) -> Tensor:
    labels = y.values.long().unsqueeze(-1)
    return torch.cat([labels, log_probs.scatter(-1, labels, -math.inf).argmax(-1, True)], -1)


def _least_factors(draws: list[tuple[Tensor, Distribution, Targets]], coverage: float) -> Tensor:
    """The log factor from which each target lies in its interval, or NaN if there is none."""
    y, mass = draws[0][2], sum(weights for weights, *_ in draws)
    if y.weights is not None:
        raise ValueError("coverage needs rows that count alike. Leave the row weights out.")
    low, high = (torch.full_like(y.values, end) for end in (_GRID[0], _GRID[-1]))
    for _ in range(22):
        middle = (low + high) / 2
        each = (
            leading(w / mass, middle) * cdf_of(tempered(d, middle.exp()), y.values)
            for w, d, _ in draws
        )
        inside = (2 * sum(each, torch.zeros_like(middle)) - 1).abs() <= coverage
        low, high = torch.where(inside, low, middle), torch.where(inside, middle, high)
    seen = leading(torch.as_tensor(mass) > 0, high) & (True if y.seen is None else y.seen)
    return high.where(seen, torch.nan)
