"""Where a temperature is chosen: temperature scaling (Guo and others, 2017), for every route.

``fit``, ``calibrate`` and ``one_pass`` take the least point of a profile of the NLL, which is
summed as the rows stream by. The Laplace approximation and the estimators keep their rows, and
``minimise`` a differentiable loss in which the temperature is one of a few factors.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical
from torch.nn import functional

from .._core.distributions import class_log_probs, entropy, tempered
from .._core.targets import Targets
from .._program.program import Conditional
from ..network.likelihood import Likelihood
from ..network.likelihoods import Labels
from .batches import require_targets

Bounds = Sequence[tuple[float, float]]
Rows = Callable[[], Iterable[Iterable[Conditional]]]
"""Gives the draws for each of some batches, as often as it is called."""

LOG_TEMPERATURES = np.sinh(np.linspace(-2.63, 2.63, 45))
"""Logarithms of factors from 1/1000 to 1000, closest near 1."""
_SEARCH = {"ftol": 1e-5, "gtol": 1e-4, "maxfun": 60}
"""L-BFGS-B's tolerances, for a loss in nats a row."""
_SPLINE_REACH = 3
"""A spline takes so many points on each side of the least."""
_EVEN_ENTROPY = 0.85
"""Classes are about equally common if their entropy is this share of the largest."""
_FIRST_LOOK, _RATE_SCALARS, _ROWS_PER_CLASS = 256, 2**20, 10
"""Rates are first judged on so many rows, use at most so many numbers, and need so many rows."""
_RATE_PRIOR = 4.0
"""The network's own rate of a class counts as so many labels of it."""
_SCALING_ROUNDS, _SCALING_TOLERANCE = 50, 1e-4
"""The offsets are found by iterative scaling."""


def minimise(loss: Callable[[Tensor], Tensor], start: Sequence[float], bounds: Bounds) -> Tensor:
    """The few numbers, within their ``bounds``, at which a differentiable ``loss`` is least."""
    from scipy.optimize import minimize

    def value_and_slope(numbers: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.inference_mode(False), torch.enable_grad():
            point = torch.tensor(numbers, device="cpu", requires_grad=True)
            value = loss(point)
            return float(value.detach()), torch.autograd.grad(value, point)[0].numpy()

    best = minimize(value_and_slope, start, jac=True, bounds=bounds, options=_SEARCH)
    return torch.from_numpy(best.x)


def minimise_tabulated(grid: np.ndarray, losses: np.ndarray) -> tuple[float, float]:
    """The point between those of the ``grid`` at which a loss is least, and the loss there."""
    from scipy.interpolate import CubicSpline

    least = int(losses.argmin())
    near = slice(max(least - _SPLINE_REACH, 0), least + _SPLINE_REACH + 1)
    spline = CubicSpline(grid[near], losses[near])
    turns = spline.derivative().roots(extrapolate=False)
    candidates = np.concatenate([[grid[least]], turns[np.isfinite(turns)]])
    best = float(candidates[spline(candidates).argmin()])
    return best, float(spline(best))


def best_temperature(profiles: Sequence[Tensor]) -> tuple[Tensor, float]:
    """The best factor on each output's temperature and their total NLL, from batches' ``profile``s.

    Each row's runner-up, its likeliest wrong class, is scored too with the weight 1 / (n + 1). That
    keeps a few easy rows from promising certainty.
    """
    total = torch.stack(list(profiles)).sum(0)
    labels, runners_up, (counts, *_) = total.reshape(*total.shape[:2], -1).numpy()
    if not (is_seen := counts > 0).any():
        raise ValueError("Every target is missing, so there is nothing to calibrate on.")
    losses = (-labels - runners_up / (counts + 1)).T[is_seen]
    own, nlls = np.array([minimise_tabulated(LOG_TEMPERATURES, loss) for loss in losses]).T
    # James and Stein's rule: outputs differ only by what a variance of 1 / 2n cannot explain.
    trust = max(1 - np.mean(0.5 / counts[is_seen]) / max(own.var(), 1e-12), 0)
    log_factors = np.full(len(counts), own.mean())
    log_factors[is_seen] += trust * (own - own.mean())
    return torch.from_numpy(np.exp(log_factors)).view(total.shape[2:]), float(nlls.sum())


def profile(conditionals: Iterable[Conditional], head: Likelihood) -> Tensor:
    """At each of ``LOG_TEMPERATURES``, one batch's total log density under the draws' mixture.

    The result is [3, factors], and then the ``head``'s ``temperature_shape``: that of the targets,
    that of the runners-up, and the targets' count.
    """
    factors = np.exp(LOG_TEMPERATURES).tolist()
    mixture = picks = None
    for weight, distribution, targets, _ in conditionals:
        y, log_probs = require_targets(targets), class_log_probs(distribution)
        shape = head.temperature_shape(distribution.batch_shape)
        if log_probs is None:
            by_value = (y.log_prob(tempered(distribution, factor)) for factor in factors)
            terms = [_by_output(values, shape).sum(2) for values in by_value]
        else:
            if picks is None and not y.soft:
                picks = _label_and_runner_up(log_probs, y)
            cooled = ((log_probs / factor).log_softmax(-1) for factor in factors)
            terms = [log_p if picks is None else log_p.gather(-1, picks) for log_p in cooled]
        term = torch.stack(terms) + (math.log(weight) if weight else -math.inf)
        mixture = term if mixture is None else torch.logaddexp(mixture, term)
    assert mixture is not None
    counts = y.counted(torch.ones(distribution.batch_shape, device=mixture.device))
    if log_probs is None:
        counts = _by_output(counts, shape).amax(2)
        of_targets, of_runners_up = mixture, torch.zeros_like(mixture)
    elif picks is None:
        is_binary = y.values.dim() < log_probs.dim()
        soft = torch.stack([1 - y.values, y.values], -1) if is_binary else y.values
        of_targets, of_runners_up = (mixture * soft).sum(-1), torch.zeros_like(mixture[..., 0])
    else:
        of_targets, of_runners_up = mixture.unbind(-1)
    parts = torch.stack([of_targets, of_runners_up, torch.ones_like(of_targets)]) * counts
    return parts.reshape(3, len(factors), -1, *shape).cpu().double().sum(2)


def _by_output(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Values as [rows, outputs, the rest], for a temperature of that ``shape``."""
    values = values.movedim(-len(shape), 1) if shape else values
    return values.reshape(len(values), math.prod(shape), -1)


def _label_and_runner_up(log_probs: Tensor, y: Targets) -> Tensor:
    labels = y.values.long().unsqueeze(-1)
    return torch.cat([labels, log_probs.scatter(-1, labels, -math.inf).argmax(-1, True)], -1)


def set_temperature(head: Likelihood, temperature: Tensor, rows: Rows) -> None:
    """Give a head its ``temperature``, and logits the offset that keeps each class's rate.

    A temperature moves every class towards an equal share, which distorts a rare one's rate. The
    offset restores that of the labels; or with class weights, which move it on purpose, the
    network's. ``rows`` are predicted at a temperature of 1.
    """
    offset = None
    if isinstance(head, Labels) and _has_rare_class(rows):
        offset = _rate_offset(rows, float(temperature.mean()), not head.reshapes_loss)
    head.temperature = temperature.to(head.temperature)
    head.offset = None if offset is None else offset.to(head.temperature)


def _has_rare_class(rows: Rows) -> bool:
    observed, count = [], 0
    for draws in rows():
        first = next(iter(draws))
        observed.append(_count_labels(first)[1])
        if (count := count + first.distribution.batch_shape[0]) >= _FIRST_LOOK:
            break
    rates = functional.normalize(torch.stack(observed).sum(0), p=1)
    if _ROWS_PER_CLASS * rates.shape[-1] ** 2 > _RATE_SCALARS:  # Enough rows would not fit.
        return False
    return bool((entropy(rates.log()) <= _EVEN_ENTROPY * math.log(rates.shape[-1])).any())


def _count_labels(draw: Conditional) -> tuple[Tensor, Tensor]:
    """How often each row counts [rows, labels, 1], and each class is observed [labels, classes].

    Pixels and tokens are rows too, and only binary labels are several.
    """
    distribution, y = draw.distribution, require_targets(draw.targets)
    shape, values = distribution.batch_shape, y.values.cpu()
    labels = shape[1] if isinstance(distribution, Bernoulli) and len(shape) == 2 else 1
    counts = y.counted(torch.ones(shape, device=y.values.device)).cpu().double().view(-1, labels, 1)
    if isinstance(distribution, Categorical) and not y.soft:
        return counts, values.flatten().bincount(counts.flatten(), distribution.param_shape[-1])[
            None
        ]
    shares = (
        torch.stack([1 - values, values], -1) if isinstance(distribution, Bernoulli) else values
    )
    return counts, (counts * shares.reshape(len(counts), labels, -1)).sum(0)


def _rate_offset(rows: Rows, temperature: float, follows_labels: bool) -> Tensor | None:
    """What to add to the logits, or None if the rows are too few to tell."""
    by_draw, masses, counts, observed = [], [], [], []
    for batch in rows():
        first, *others = batch
        row_counts, classes = _count_labels(first)
        counts.append(row_counts)
        observed.append(classes)
        for draw in (first, *others):
            log_probs = cast(Tensor, class_log_probs(draw.distribution)).cpu().double()
            by_draw.append(log_probs.reshape(len(row_counts), *classes.shape))
            masses.append(draw.weight * row_counts)
        if sum(map(Tensor.numel, by_draw)) > _RATE_SCALARS:
            break
    log_probs, mass, count = map(torch.cat, (by_draw, masses, counts))
    if count.any(1).sum() < _ROWS_PER_CLASS * log_probs.shape[-1]:
        return None
    one_row = float(count[count > 0].mean())
    wanted = expected = (mass * log_probs.exp()).sum(0)
    if follows_labels:
        prior = _RATE_PRIOR * one_row
        wanted = expected * (torch.stack(observed).sum(0) + prior) / (expected + prior)
        wanted = functional.normalize(wanted, p=1) * expected.sum(-1, keepdim=True)
    offset = torch.zeros_like(wanted)
    for _ in range(_SCALING_ROUNDS):  # One more row of each class steadies those that have few.
        predicted = (mass * (log_probs / temperature + offset).softmax(-1)).sum(0)
        change = ((wanted + one_row) / (predicted + one_row)).log()
        offset += change
        if change.abs().max() < _SCALING_TOLERANCE:
            break
    offset *= temperature
    return offset[:, 1] - offset[:, 0] if isinstance(first.distribution, Bernoulli) else offset[0]
