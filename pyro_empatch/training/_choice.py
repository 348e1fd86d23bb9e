"""What held-out rows decide at the end of a run: the weights, the spread and the temperature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean

from .._data import Batches
from .._fits import Fit
from .._guide import RESTING_SPREAD
from ._scores import Scores, scores, total
from ._units import typical_scale

_SHARES = (0.0, 0.5, 1.0)
_NARROWINGS = 3
_TOLERANCE = 0.1
"""Over the root of the number of targets: how far the draws' NLL may exceed the mean network's."""
_LEARNED = 0.1


@dataclass(frozen=True)
class Choice:
    """The average's share in the weights, the spread to predict with, and each head's calibration.

    That is a temperature, or for a regression the typical noise scale, which carries over from one
    run to another where a factor on it does not.
    """

    averaged: float
    spread: float | None = None
    calibration: dict[str, float] = field(default_factory=dict)


def predictive_spread(trained: float) -> float:
    """Noise that regularises a network is wider than the doubt that is left afterwards."""
    return max(trained / 2, RESTING_SPREAD)


def choose_weights(
    fit: Fit, held: Batches, blend: Callable[[float], None], averaged: bool
) -> tuple[float, Scores]:
    """The best of the last weights, their average and the midpoint, with its scores."""
    draws = 1 if fit.components is not None and all(fit.components.adaptive) else None
    found = {}
    for share in _SHARES if averaged else _SHARES[:1]:
        blend(share)
        found[share] = scores(fit, held, draws, tempered=True)
    return min(found.items(), key=lambda pair: total(pair[1]))


def choose_spread(fit: Fit, held: Batches, trained: float, mean: Scores) -> tuple[float, Scores]:
    """The usual spread, or a narrower one if its draws score worse than the ``mean`` network."""
    assert fit.components is not None
    allowed = total(mean) + sum(_TOLERANCE / math.sqrt(s.targets or 1) for s in mean.values())
    for narrowing in range(_NARROWINGS + 1):
        fit.components.set_spread(spread := predictive_spread(trained) / 3**narrowing)
        if total(found := scores(fit, held, None, tempered=True)) <= allowed:
            break
    return spread, found


def calibration(
    fit: Fit, probe: Batches, found: Scores, start: Scores, earlier: dict[str, float]
) -> dict[str, float]:
    """Each head's, from its scores on the held-out rows now, and any at the ``start``.

    A network that had learned those rows before the run would seem surer than it is. So where the
    run did not improve on them, the temperature stays at least the ``earlier`` one.
    """
    assert fit.lifted is not None
    heads, chosen = fit.lifted.likelihood.heads(), {}
    for site, score in found.items():
        if heads[site].tempers and score.targets:
            stale = site in start and start[site].gap_to(score) < _LEARNED
            # A noise scale that is still too wide would have shrunk on any rows, seen or not.
            bounded = stale and (score.from_zero or earlier[site] > 1)
            temperature = max(score.temperature, earlier[site] * bounded)
            chosen[site] = temperature * _unit(fit, probe, site)
    return chosen


def set_temperatures(fit: Fit, probe: Batches, choice: Choice) -> None:
    for site, value in choice.calibration.items():
        assert fit.lifted is not None
        fit.lifted.likelihood.heads()[site].temperature.fill_(value / _unit(fit, probe, site))


def _unit(fit: Fit, probe: Batches, site: str) -> float:
    assert fit.lifted is not None
    is_scale = fit.lifted.likelihood.heads()[site].tempers == "scale"
    return typical_scale(fit, probe, site) if is_scale else 1.0


def pooled(fit: Fit, choices: Sequence[Choice]) -> Choice:
    """Several folds' choices as one, much as if their rows had been scored together."""
    assert fit.lifted is not None
    spreads, both = [choice.spread for choice in choices if choice.spread is not None], {}
    for site, head in fit.lifted.likelihood.heads().items():
        power = 2 if head.tempers == "scale" else -1  # Variances add, and so do the logits' slopes.
        if own := [c.calibration[site] ** power for c in choices if site in c.calibration]:
            both[site] = fmean(own) ** (1 / power)
    averaged = fmean(choice.averaged for choice in choices)
    return Choice(averaged, geometric_mean(spreads) if spreads else None, both)
