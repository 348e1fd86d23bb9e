"""Fit a temperature, or the weights of a mixture, to held-out rows."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Distribution

from .._core.batches import Batch, Batches
from .._core.distributions import LOG_TEMPERATURES, best_on_grid, cdf_of, per_row, tempered
from .._core.prediction import class_log_probs, entropy
from .._core.scores import paired_log_probs, stacking_weights
from .._core.targets import Targets
from .._core.tensors import Data
from .._program.calling import Model
from ..network.likelihood import Likelihood
from ..network.loss import Loss
from .batches import BatchPredictor, batches_for, require_targets, score_each
from .conformal import conformal_quantile
from .fit import Fit, Source
from .kinds import resolve
from .plan import Plan

_RATE_SCALARS, _EVEN = 2**18, 0.85
Each = Iterator[tuple[float, Distribution, Targets]]
"""For one batch, each draw's weight and distribution, with the targets."""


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
class Calibrator:
    """Scores a fit on ``batches`` at other temperatures, as factors on the present one."""

    fit: Fit
    batches: Batches
    num_samples: int | None
    site: str | None = None

    def _passes(self) -> Iterator[Each]:
        draws = BatchPredictor(self.fit, self.num_samples, Plan(0))

        def each(batch: Batch) -> Each:
            for sample, distribution, y in draws.distributions(batch.args, self.site):
                yield sample.weight, distribution, require_targets(y)

        return map(each, self.batches.epoch())

    def best_temperature(self) -> tuple[float, float]:
        """The best factor, and the total NLL there."""
        return _best_temperature([_profile(each) for each in self._passes()])

    def rate_offset(self, temperature: float) -> Tensor | None:
        """What to add to the logits so that ``temperature`` leaves each class's mean probability.

        A temperature moves every class towards an equal share, which distorts a rare one's rate.
        None if the classes are about equally common, or the rows too few to tell.
        """
        parts, size, binary = list[Tensor](), 0, False
        for each in self._passes():
            _, distribution, y = next(each)
            log_probs, binary = class_log_probs(distribution), isinstance(distribution, Bernoulli)
            assert log_probs is not None
            if binary and log_probs.dim() == 3:
                parts.append(log_probs)
            else:
                parts.append(
                    (log_probs if y.seen is None else log_probs[y.seen]).flatten(0, -2)[:, None]
                )
            if (size := size + parts[-1].numel()) > _RATE_SCALARS:
                break
        cooled = torch.cat(parts).cpu().double()  # [rows, labels, classes]
        wanted, classes = (cooled * temperature).softmax(-1).sum(0), cooled.shape[-1]
        even = entropy((wanted / len(cooled)).log()) > _EVEN * math.log(classes)
        if even.all():
            return None
        offset = torch.zeros_like(wanted)
        for _ in range(50):  # One more row of each class steadies those that have few.
            offset += ((wanted + 1) / ((cooled + offset).softmax(-1).sum(0) + 1)).log()
        offset *= temperature * (len(cooled) >= 10 * classes)
        return offset[:, 1] - offset[:, 0] if binary else offset[0]

    def covering(self, coverage: float, head: Likelihood) -> Tensor:
        """For each output, the factor at which a new target is covered with that probability."""
        needed = [_least_factors(list(each), coverage) for each in self._passes()]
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
        heads = self.fit.heads
        head = heads[self.site or next(iter(heads))]
        tally, profiles = _Tally(head), []
        for draws in map(tally.counting, self._passes()):
            if tempered and head.tempers:
                profiles.append(_profile(draws))
            else:
                deque(draws, maxlen=0)
        temperature, total, count = 1.0, tally.nll, tally.targets
        if profiles and count:
            temperature, total = _best_temperature(profiles)
        return Score(total / tally.mass if count else 0.0, count, tally.from_zero, temperature)


@dataclass
class _Tally:
    """The draws' mean total ``nll``, over so many ``targets``, whose weights sum to ``mass``."""

    head: Likelihood
    nll: float = 0.0
    mass: float = 0.0
    targets: int = 0
    from_zero: bool = False

    def counting(self, draws: Each) -> Each:
        """One batch's draws, each added as it passes, so that only one is in memory."""
        for weight, distribution, y in draws:
            if isinstance(self.head, Loss):
                terms = self.head.log_likelihood(distribution, y)
            else:
                terms = y.counted(y.log_prob(distribution))
            counts = y.counted(torch.ones_like(terms))
            self.nll -= weight * float(terms.sum())
            self.mass += weight * float(counts.sum())
            yield weight, distribution, y
        self.targets += int((counts > 0).sum())
        self.from_zero = isinstance(self.head, Loss) or class_log_probs(distribution) is not None


def _best_temperature(profiles: list[Tensor]) -> tuple[float, float]:
    """The best factor and its total NLL, from each batch's ``_profile``.

    One more label, a runner-up, keeps a few easy rows from promising certainty.
    """
    labels, rivals, (count, *_) = torch.stack(profiles).sum(0).numpy()
    if not count:
        raise ValueError("Every target is missing, so there is nothing to calibrate on.")
    return best_on_grid(-labels - rivals / (count + 1))


def _profile(each: Each) -> Tensor:
    """At each factor: the targets' total log density, the runners-up's, and how many there are."""
    total = picks = None
    for weight, distribution, y in each:
        log_probs = class_log_probs(distribution)
        if log_probs is None:
            terms = [
                per_row(y.log_prob(tempered(distribution, f)))
                for f in np.exp(LOG_TEMPERATURES).tolist()
            ]
        else:
            picks = _label_and_rival(log_probs, y) if picks is None and not y.soft else picks
            cooled = ((log_probs / f).log_softmax(-1) for f in np.exp(LOG_TEMPERATURES).tolist())
            terms = [log_p if picks is None else log_p.gather(-1, picks) for log_p in cooled]
        term = torch.stack(terms) + (math.log(weight) if weight else -math.inf)
        total = term if total is None else torch.logaddexp(total, term)
    assert total is not None
    counts = y.counted(torch.ones(distribution.batch_shape, device=total.device))
    if log_probs is None:
        counts = counts.reshape(len(counts), -1).amax(1)
        log_p, rivals = total, torch.zeros_like(total)
    elif picks is None:
        soft = (
            y.values
            if y.values.dim() == log_probs.dim()
            else torch.stack([1 - y.values, y.values], -1)
        )
        log_p, rivals = (total * soft).sum(-1), torch.zeros_like(total[..., 0])
    else:
        log_p, rivals = total.unbind(-1)
    sums = [(part * counts).flatten(1).cpu().double().sum(1) for part in (log_p, rivals)]
    return torch.stack([*sums, counts.sum().cpu().double().expand(len(LOG_TEMPERATURES))])


def _label_and_rival(log_probs: Tensor, y: Targets) -> Tensor:
    labels = y.values.long().unsqueeze(-1)
    return torch.cat([labels, log_probs.scatter(-1, labels, -math.inf).argmax(-1, True)], -1)


def _least_factors(draws: list[tuple[float, Distribution, Targets]], coverage: float) -> Tensor:
    """The log factor from which each target lies in its interval, or NaN if there is none."""
    y = draws[0][2]
    if y.weights is not None:
        raise ValueError("coverage needs rows that count alike. Leave the row weights out.")
    low, high = (
        torch.full_like(y.values, end) for end in (LOG_TEMPERATURES[0], LOG_TEMPERATURES[-1])
    )
    for _ in range(22):
        middle = (low + high) / 2
        each = (w * cdf_of(tempered(d, middle.exp()), y.values) for w, d, _ in draws)
        inside = (2 * sum(each, torch.zeros_like(middle)) - 1).abs() <= coverage
        low, high = torch.where(inside, low, middle), torch.where(inside, middle, high)
    return high if y.seen is None else high.where(y.seen, torch.nan)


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
    """Maximise the predictive likelihood of held-out ``data`` over one factor, and return it.

    For ``"normal"`` and ``"heteroscedastic"`` it multiplies the noise scale, which training rows
    make too small. For classes it is a temperature on every draw's logits. It is kept in
    ``model.likelihood.temperature``, is saved with the model, and is replaced by ``fit``.

    :param coverage: for regression, choose a factor for each output, at which central intervals
        of this probability hold a new target at least that often. It returns their geometric mean.
    """
    fit = resolve(model, guide)
    heads = list(dict.fromkeys(_head(member, site) for member in fit.members))
    if coverage is not None and not (heads[0].tempers == "scale" and 0 < coverage < 1):
        raise ValueError("coverage is for regression, and must lie between 0 and 1, as in 0.9.")
    rows = Calibrator(fit, batches_for(fit, data, batch_size), num_samples, site)
    factor = (
        torch.tensor(rows.best_temperature()[0], device="cpu")
        if coverage is None
        else rows.covering(coverage, heads[0])
    )
    for head in heads:
        head.temperature = head.temperature * factor.to(head.temperature)
    return float(factor.log().mean().exp())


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


@torch.no_grad()
def stack(
    model: Model,
    guide: Source,
    data: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> Source:
    """A copy of ``guide`` whose weights maximise the log predictive density of held-out ``data``.

    It weighs the components of a joint ``EnsemblePatchGuide``, or the fits of an ensemble.
    """
    fit = resolve(model, guide)
    sources = [
        BatchPredictor(each, num_samples, Plan(0, component=k)) for each, k in fit.alternatives()
    ]
    scores = score_each(sources, batches_for(fit, data, batch_size), site, only_density=True)
    return fit.reweighted(stacking_weights(paired_log_probs(scores)))
