"""What held-out rows decide at the end of a run: the weights, the spread and the temperature."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, geometric_mean

from .._core.batches import Batches
from .._core.processes import Shard, from_each_process, randomness_kept
from ..guide.start import RESTING_SPREAD
from ..network.likelihoods import Labels
from ..prediction.calibration import Calibrator
from ..prediction.fit import Fit
from .holdout import HeadScores, Split, score_heads, total_nll
from .options import History
from .units import typical_scale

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
    """The spread to predict with. It is narrower than the noise that regularised training."""
    return max(trained / 2, RESTING_SPREAD)


def choose_weights(
    fit: Fit, held: Batches, blend: Callable[[float], None], averaged: bool
) -> tuple[float, HeadScores]:
    """The best of the last weights, their average and the midpoint, with its scores."""
    draws = 1 if all(fit.adaptive) else None
    found = {}
    for share in _SHARES if averaged else _SHARES[:1]:
        blend(share)
        found[share] = score_heads(fit, held, draws, tempered=True)
    return min(found.items(), key=lambda pair: total_nll(pair[1]))


def choose_spread(
    fit: Fit, held: Batches, trained: float, mean: HeadScores
) -> tuple[float, HeadScores]:
    """The usual spread, or a narrower one if its draws score worse than the ``mean`` network."""
    allowed = total_nll(mean) + sum(_TOLERANCE / math.sqrt(s.targets or 1) for s in mean.values())
    for narrowing in range(_NARROWINGS + 1):
        fit.set_spread(spread := predictive_spread(trained) / 3**narrowing)
        if total_nll(found := score_heads(fit, held, None, tempered=True)) <= allowed:
            break
    return spread, found


def calibration(
    fit: Fit, probe: Batches, found: HeadScores, start: HeadScores, earlier: dict[str, float]
) -> dict[str, float]:
    """Each head's calibration, from its held-out scores now and any at the ``start``.

    A network that had learned those rows before the run would seem surer than it is. So where the
    run did not improve on them, the temperature stays at least the ``earlier`` one.
    """
    heads, chosen = fit.heads, {}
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
        fit.heads[site].temperature.fill_(value / _unit(fit, probe, site))


def keep_rates(fit: Fit, probe: Batches, rows: Batches, shard: Shard) -> None:
    """Offset the logits, if a temperature would change how common the classes are on ``rows``."""
    for site, head in fit.heads.items():
        temperature, offset = float(head.temperature.mean()), None
        if isinstance(head, Labels) and abs(math.log(temperature)) > 0.05:
            with randomness_kept(rows.generator, seed=0):
                if Calibrator(fit, probe, 1, site).rate_offset(temperature) is not None:
                    offset = Calibrator(fit, rows, 1, site).rate_offset(temperature)
        offset = from_each_process(offset, shard)[0]
        head.offset = None if offset is None else offset.to(head.temperature)


def _unit(fit: Fit, probe: Batches, site: str) -> float:
    is_scale = fit.heads[site].tempers == "scale"
    return typical_scale(fit, probe, site) if is_scale else 1.0


def pool_choices(fit: Fit, choices: Sequence[Choice]) -> Choice:
    """Several folds' choices as one, much as if their rows had been scored together."""
    spreads, both = [choice.spread for choice in choices if choice.spread is not None], {}
    for site, head in fit.heads.items():
        power = 2 if head.tempers == "scale" else -1  # Variances add, and so do the logits' slopes.
        if powers := [c.calibration[site] ** power for c in choices if site in c.calibration]:
            both[site] = fmean(powers) ** (1 / power)
    averaged = fmean(choice.averaged for choice in choices)
    return Choice(averaged, geometric_mean(spreads) if spreads else None, both)


def summarise_fit(fit: Fit, split: Split, history: History, choice: Choice) -> str:
    """One line on what was held out and chosen; empty where there was nothing to choose."""
    if fit.lifted is None or not (fit.is_mixture or split.held is not None or choice.averaged):
        return ""
    names = {0.0: "the last weights", 1.0: "the averaged weights"}
    weights = names.get(choice.averaged, f"weights {choice.averaged:.0%} averaged")
    if split.folds:
        assert split.folds[0].held is not None
        count, size = len(split.folds), split.folds[0].held.num_rows
        trials = f"{count} trial run" + "s" * (count > 1)
        rows = f"Trained on all rows, after {trials} without {size} of them"
    elif split.held is None:
        return f"Held out no rows, so nothing is calibrated (see holdout=); kept {weights}."
    elif split.carved:
        rows = f"Held out {history.held_out:,} of {fit.lifted.num_data:,} rows"
    else:
        rows = "Held out the rows of holdout="
    chosen, heads = [weights], fit.heads
    if fit.adaptive.sigma:
        chosen.append(f"σ = {fit.guide.sigma:.2g} ({history.sigma[-1]:.2g} in training)")
    for site in choice.calibration:
        name = "temperature" if heads[site].tempers == "logits" else "noise factor"
        owner = f"{site}'s " * (len(heads) > 1)
        chosen.append(f"{owner}{name} {float(heads[site].temperature):.3g}")
    return f"{rows}; chose {', '.join(chosen)}."
