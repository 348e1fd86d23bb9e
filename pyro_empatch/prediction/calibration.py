"""``Calibrator``: score a fit on held-out rows, and give it the temperature that they prefer."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.batches import Batches, LoaderBatches, first_rows
from .._core.distributions import cdf_of, has_classes, tempered
from .._core.tensors import Data
from .._program.arguments import Model
from .._program.program import Conditional
from ..network.likelihood import Likelihood, PerOutput
from ..network.loss import Loss
from .batches import batches_for, require_targets
from .conformal import conformal_quantile
from .draws import Draws
from .fit import Fit, Source
from .kinds import resolve
from .temperature import LOG_TEMPERATURES, best_temperature, profile, set_temperature

_BISECTIONS, _PEEKED_ROWS = 22, 2048
_MOST_ROUNDS, _SETTLED = 6, 0.02
"""A temperature and an offset take turns, until the first moves by so small a log factor."""


class Score(NamedTuple):
    """The ``nll`` of each of so many ``targets``. It is ``from_zero`` if a perfect fit's is 0."""

    nll: float
    targets: int
    from_zero: bool
    temperature: PerOutput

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
class Calibrator:
    """Scores a fit on ``batches`` at other temperatures, as factors on the present one."""

    fit: Fit
    batches: Batches
    num_samples: int | None
    site: str | None = None

    @property
    def _site(self) -> str:
        return self.site or next(iter(self.fit.heads))

    def _by_batch(self) -> Iterator[Iterator[Conditional]]:
        draws = Draws(self.fit, self.num_samples)
        return (draws.conditionals(batch.args, self.site) for batch in self.batches.epoch())

    def best_temperature(self) -> tuple[Tensor, float]:
        """The best factor for each output, and the total NLL there."""
        head = _head(self.fit.members[0], self.site)
        return best_temperature([profile(batch, head) for batch in self._by_batch()])

    def set_temperature(self, temperature: Tensor) -> None:
        """Give a single fit this temperature, and keep its classes' rates on the batches."""
        head = self.fit.heads[self._site]
        before = head.temperature, head.offset
        head.reset_temperature()
        try:
            set_temperature(head, temperature, self._by_batch)
        except BaseException:
            head.temperature, head.offset = before
            raise

    def multiply_temperature(self, factor: Tensor) -> None:
        """The same for a factor on the present one, in each member of the fit."""
        for head, member in self._owners().items():
            temperature = head.temperature * factor.to(head.temperature)
            replace(self, fit=member).set_temperature(temperature)

    def calibrate(self) -> float:
        """Give the fit the temperature that held-out batches prefer, and return its factor."""
        again, heads = self, list(self._owners())
        if isinstance(self.batches, LoaderBatches) and self.batches.is_one_shot:
            again = replace(self, batches=first_rows(self.batches.peek(_PEEKED_ROWS), _PEEKED_ROWS))
        with _without_offsets(heads):
            factor = total = self.best_temperature()[0]
        for number in range(1, _MOST_ROUNDS + 1):
            again.multiply_temperature(factor)
            if number == _MOST_ROUNDS or all(head.offset is None for head in heads):
                break
            factor = again.best_temperature()[0]
            if factor.log().abs().max() < _SETTLED:
                break
            total = total * factor
        return float(total.log().mean().exp())

    def _owners(self) -> dict[Likelihood, Fit]:
        return {_head(member, self.site): member for member in self.fit.members}

    def covering(self, coverage: float, head: Likelihood) -> Tensor:
        """For each output, the factor at which a new target is covered with that probability."""
        needed = [_least_factors(list(batch), coverage) for batch in self._by_batch()]
        axis = head.output_axis(needed[0].shape)
        columns = (part[..., None] if axis is None else part.movedim(axis, -1) for part in needed)
        factors = conformal_quantile(torch.cat([part.flatten(0, -2) for part in columns]), coverage)
        if (factors.abs() > LOG_TEMPERATURES[-1] - 1e-3).any():
            raise ValueError(
                f"No noise scale gives a coverage of {coverage}: the draws' disagreement alone "
                "covers more, or the fit is far off. Leave coverage out, to maximise likelihood."
            )
        return factors.exp().view(() if axis is None else (-1, *[1] * (needed[0].dim() - axis - 1)))

    def score(self, *, tempered: bool = False) -> Score:
        """The draws' mean NLL for one target; or, ``tempered``, their mixture's at its best."""
        head = self.fit.heads[self._site]
        tally, profiles = _Tally(head), []
        for batch in map(tally.counting, self._by_batch()):
            if tempered and head.tempers:
                profiles.append(profile(batch, head))
            else:
                deque(batch, maxlen=0)
        temperature, total = torch.ones((), device="cpu"), tally.nll
        if profiles and tally.targets:
            temperature, total = best_temperature(profiles)
        nll = total / tally.mass if tally.targets else 0.0
        return Score(nll, tally.targets, tally.from_zero, temperature.tolist())


@dataclass
class _Tally:
    """The draws' mean total ``nll``, over so many ``targets``, whose weights sum to ``mass``."""

    head: Likelihood
    nll: float = 0.0
    mass: float = 0.0
    targets: int = 0
    from_zero: bool = False

    def counting(self, batch: Iterable[Conditional]) -> Iterator[Conditional]:
        """One batch's draws, each added as it passes, so that only one is in memory."""
        for conditional in batch:
            weight, distribution, targets, _ = conditional
            y = require_targets(targets)
            if isinstance(self.head, Loss):
                terms = self.head.log_likelihood(distribution, y)
            else:
                terms = y.counted(y.log_prob(distribution))
            counts = y.counted(torch.ones_like(terms))
            self.nll -= weight * float(terms.sum())
            self.mass += weight * float(counts.sum())
            yield conditional
        self.targets += int((counts > 0).sum())
        self.from_zero = isinstance(self.head, Loss) or has_classes(distribution)


def _least_factors(batch: Sequence[Conditional], coverage: float) -> Tensor:
    """The log factor from which each target lies in its interval, or NaN if there is none."""
    y = require_targets(batch[0].targets)
    if y.weights is not None:
        raise ValueError("coverage needs rows that count alike. Leave the row weights out.")
    low, high = (torch.full_like(y.values, end) for end in LOG_TEMPERATURES[[0, -1]].tolist())
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        cdfs = (c.weight * cdf_of(tempered(c.distribution, middle.exp()), y.values) for c in batch)
        inside = (2 * sum(cdfs, torch.zeros_like(middle)) - 1).abs() <= coverage
        low, high = torch.where(inside, low, middle), torch.where(inside, middle, high)
    return high if y.seen is None else high.where(y.seen, torch.nan)


@contextmanager
def _without_offsets(heads: Sequence[Likelihood]) -> Iterator[None]:
    offsets = [head.offset for head in heads]
    try:
        for head in heads:
            head.offset = None
        yield
    finally:
        for head, offset in zip(heads, offsets, strict=True):
            head.offset = offset


@torch.no_grad()
def calibrate(
    model: Model,
    guide: Source,
    data: Data,
    *,
    coverage: float | None = None,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> float:
    """Maximise the predictive likelihood of held-out ``data`` over a factor, and return it.

    For ``"normal"`` and ``"heteroscedastic"`` it multiplies the noise scale, which training rows
    make too small. Each output has its own, and it returns their geometric mean. For classes it is
    a temperature on every draw's logits, which also get an offset that keeps a rare class's rate.
    It is kept in ``model.likelihood.temperature``, is saved with the model, and is replaced by
    ``fit``.

    :param coverage: for regression, choose the factors at which central intervals
        of this probability hold a new target at least that often.
    """
    fit = resolve(model, guide)
    heads = [_head(member, site) for member in fit.members]
    if coverage is not None and not (heads[0].tempers == "scale" and 0 < coverage < 1):
        raise ValueError("coverage is for regression, and must lie between 0 and 1, as in 0.9.")
    calibrator = Calibrator(fit, batches_for(fit, data, batch_size), num_samples, site)
    if coverage is None:
        overall = calibrator.calibrate()
    else:
        calibrator.multiply_temperature(factor := calibrator.covering(coverage, heads[0]))
        overall = float(factor.log().mean().exp())
    fit.publish()
    return overall


def _head(fit: Fit, site: str | None) -> Likelihood:
    heads = fit.heads
    if len(heads) > 1 and site not in heads:
        raise ValueError(f"Say which head to calibrate with site=. They are {list(heads)}.")
    head = heads.get(site or next(iter(heads), ""))
    if head is None or not head.tempers:
        raise TypeError(
            "calibrate needs a lifted model with one of the built-in likelihoods that have logits "
            "or a noise scale, or with a Likelihood that says what it `tempers`."
        )
    return head
