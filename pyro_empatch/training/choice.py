"""What held-out rows decide at the end of a run: the weights, the spread and the temperature."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from statistics import fmean, geometric_mean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.batches import Batches
from .._core.foreign import TrackingNorm
from .._core.processes import Shard, all_gather, all_reduce_mean, randomness_kept
from ..network.likelihood import PerOutput
from ..prediction.calibration import Calibrator
from ..prediction.fit import Fit
from .average import WeightAverage
from .backup import Backup
from .holdout import HeadScores, Split, score_heads, total_nll
from .noise import predictive_spread
from .policy import adaptive, is_network_mixture, set_spread
from .statistics import NORM_BATCHES, measure_norms, measure_statistics, needs_own_statistics
from .units import Units, in_standard_units, typical_scales

_SHARES, _UNJUDGED_SHARE = (0.0, 0.5, 1.0), 0.5
_FEWEST_ITERATES = 8
"""An average of fewer is not worth the passes that would judge it."""
_TRIAL_BATCHES = 4
"""BatchNorm's statistics for weights that are only being compared, all on the same batches."""
_FEWEST_BATCHES, _STEPS_PER_BATCH = 2, 4
"""A short run measures its statistics on one batch for so many steps, which costs 8% of them."""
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
    calibration: dict[str, PerOutput] = field(default_factory=dict)


class Trials(NamedTuple):
    """What trial runs on folds chose, and their mean spread in each epoch."""

    choice: Choice
    spreads: list[float]


@dataclass(frozen=True)
class Ending:
    """A run after its last step: so many ``steps`` on ``batches``, of which ``probe`` are a few.

    ``norms`` are the layers whose running statistics it trained. If it ``adapts``, it sets the
    gains' spread.
    """

    fit: Fit
    parameters: Sequence[Tensor]
    average: WeightAverage | None
    units: Sequence[Units]
    norms: Sequence[TrackingNorm]
    batches: Batches
    probe: Batches
    steps: int
    adapts: bool
    seed: int
    shard: Shard

    def choose(
        self, held: Batches, trained: float, untrained: HeadScores, earlier: dict[str, float]
    ) -> Choice:
        """Keep what ``held`` rows prefer, after a last epoch with the spread ``trained``."""
        fit, spread = self.fit, None
        with in_standard_units(self.units):
            self.set_spread(0.0)
            share, scores = self._choose_weights(held)
            if self.adapts:
                spread, scores = choose_spread(fit, held, trained, scores)
            calibrated = calibration(fit, self.probe, scores, untrained, earlier)
        choice = all_gather(Choice(share, spread, calibrated), self.shard)[0]
        self.set_spread(choice.spread or 0.0)
        return choice

    def adopt(self, choice: Choice | None) -> Choice:
        """Keep the weights that trial runs chose; or without any, the midpoint to the average."""
        if choice is None:
            choice = Choice(_UNJUDGED_SHARE if self._num_iterates else 0.0)
        with in_standard_units(self.units):
            self.set_spread(0.0)
            self._blend(choice.averaged)
        self.set_spread(choice.spread or 0.0)
        return choice

    @torch.no_grad()
    def calibrate(self, choice: Choice) -> None:
        """Set the chosen temperatures. Every process takes the first one's."""
        for site, value in choice.calibration.items():
            head = self.fit.heads[site]
            own = np.asarray(value) / _unit(self.fit, self.probe, site, np.shape(value))
            temperature = head.temperature.new_tensor(all_gather(own, self.shard)[0])
            with randomness_kept(self.batches.generator, seed=0):
                calibrator = Calibrator(self.fit, self.batches, 1, site)
                calibrator.set_temperature(
                    temperature.expand_as(head.temperature * temperature).clone()
                )
            offset = None if head.offset is None else head.offset.cpu()
            offset = all_gather(offset, self.shard)[0]
            head.offset = None if offset is None else offset.to(head.temperature)

    def set_spread(self, spread: float) -> None:
        if self.adapts:
            set_spread(self.fit, spread)

    @property
    def _num_iterates(self) -> int:
        return 0 if self.average is None else self.average.num_iterates

    def _choose_weights(self, held: Batches) -> tuple[float, HeadScores]:
        """Keep the best of the last weights, their average and the midpoint, with its scores."""
        draws = 1 if all(adaptive(self.fit)) else None
        if self._num_iterates < _FEWEST_ITERATES:
            self._blend(0.0)
            return 0.0, score_heads(self.fit, held, draws, tempered=True)
        last, scores = Backup(self.parameters), {}
        last.keep()
        for share in _SHARES:
            self._blend(share, _TRIAL_BATCHES)
            scores[share] = score_heads(self.fit, held, draws, tempered=True)
            last.restore()
        best = all_gather(min(scores, key=lambda s: total_nll(scores[s])), self.shard)[0]
        self._blend(best, NORM_BATCHES)
        if self.norms and not self.adapts:  # The temperature has to suit the final statistics.
            return best, score_heads(self.fit, held, draws, tempered=True)
        return best, scores[best]

    def _blend(self, share: float, batches: int | None = None) -> None:
        """Go this ``share`` of the way from the weights to their average.

        The statistics are measured on so many ``batches``, or by default if they no longer fit.
        """
        if self.average is not None:
            self.average.blend(share)
        if share or self.adapts or batches:
            self.measure_norms(batches or NORM_BATCHES)
        self.measure_components()

    def measure_norms(self, most_batches: int = NORM_BATCHES) -> None:
        """Measure the running statistics again, for the weights and the spread as they are now."""
        count = min(most_batches, max(self.steps // _STEPS_PER_BATCH, _FEWEST_BATCHES))
        if self.norms:
            with randomness_kept(self.batches.generator, self.seed + self.shard.rank):
                measure_norms(self.fit, self.norms, islice(self.batches.epoch(0, self.seed), count))
            all_reduce_mean([t for n in self.norms for t in n.buffers()], self.shard)

    def measure_components(self) -> None:
        """Give each component statistics of its own, if it trained under them."""
        if (model := self.fit.lifted) is not None and needs_own_statistics(self.fit):
            frozen = model.bind().frozen_norms()
            with randomness_kept(self.batches.generator):
                tables = measure_statistics(model, self.fit.guide, self.batches, self.seed, frozen)
            all_reduce_mean(tables.values(), self.shard)


def choose_spread(
    fit: Fit, held: Batches, trained: float, mean: HeadScores
) -> tuple[float, HeadScores]:
    """The usual spread, or a narrower one if its draws score worse than the ``mean`` network."""
    allowed = total_nll(mean) + sum(_TOLERANCE / math.sqrt(s.targets or 1) for s in mean.values())
    for narrowing in range(_NARROWINGS + 1):
        set_spread(fit, spread := predictive_spread(trained) / 3**narrowing)
        if total_nll(scores := score_heads(fit, held, None, tempered=True)) <= allowed:
            break
    return spread, scores


def calibration(
    fit: Fit, probe: Batches, scores: HeadScores, start: HeadScores, earlier: dict[str, float]
) -> dict[str, PerOutput]:
    """Each head's calibration, from its held-out scores now and any at the ``start``.

    A network that had learned those rows before the run would seem surer than it is. So where the
    run did not improve on them, the temperature stays at least the ``earlier`` one.
    """
    heads, chosen = fit.heads, {}
    for site, score in scores.items():
        if heads[site].tempers and score.targets:
            stale = site in start and start[site].gap_to(score) < _LEARNED
            # A noise scale that is still too wide would have shrunk on any rows, seen or not.
            bounded = stale and (score.from_zero or earlier[site] > 1)
            temperature = np.maximum(np.asarray(score.temperature), earlier[site] if bounded else 0)
            chosen[site] = (temperature * _unit(fit, probe, site, temperature.shape)).tolist()
    return chosen


def _unit(fit: Fit, probe: Batches, site: str, shape: tuple[int, ...]) -> np.ndarray:
    """A regression's typical noise scale, for each output of a temperature of that ``shape``."""
    if fit.heads[site].tempers != "scale":
        return np.ones(shape)
    logs = typical_scales(fit, probe, site).log()
    return (logs.view(shape) if shape else logs.mean()).exp().numpy()


def pool_choices(fit: Fit, choices: Sequence[Choice]) -> Choice:
    """Several folds' choices as one, much as if their rows had been scored together."""
    spreads, both = [choice.spread for choice in choices if choice.spread is not None], {}
    for site, head in fit.heads.items():
        power = 2 if head.tempers == "scale" else -1  # Variances add, and so do the logits' slopes.
        if values := [c.calibration[site] for c in choices if site in c.calibration]:
            both[site] = (np.mean(np.array(values) ** power, 0) ** (1 / power)).tolist()
    averaged = fmean(choice.averaged for choice in choices)
    return Choice(averaged, geometric_mean(spreads) if spreads else None, both)


def summarise(fit: Fit, split: Split, choice: Choice, sigmas: Sequence[float]) -> str:
    """One line on what was held out and chosen; empty where there was nothing to choose."""
    judged = split.held is not None or bool(split.folds)
    if not (judged or (fit.lifted is not None and (is_network_mixture(fit) or choice.averaged))):
        return ""
    names = {0.0: "the last weights", 1.0: "the averaged weights"}
    weights = names.get(choice.averaged, f"weights {choice.averaged:.0%} averaged")
    if split.folds:
        assert split.folds[0].held is not None
        count, size = len(split.folds), split.folds[0].held.num_rows
        trials = "1 trial run" if count == 1 else f"{count} trial runs"
        rows = f"Trained on all rows, after {trials} without {size} of them"
    elif split.held is None:
        return f"Held out no rows, so nothing is calibrated (see holdout=); kept {weights}."
    elif split.carved:
        held, kept = split.held.num_rows or 0, split.train.num_rows or 0
        rows = f"Held out {held:,} of {held + kept:,} rows"
    else:
        rows = "Held out the rows of holdout="
    chosen, heads = [weights], fit.heads
    if adaptive(fit).sigma and sigmas:
        chosen.append(f"σ = {fit.guide.sigma:.2g} ({sigmas[-1]:.2g} in training)")
    for site in choice.calibration:
        name = "temperature" if heads[site].tempers == "logits" else "noise factor"
        owner = f"{site}'s " if len(heads) > 1 else ""
        chosen.append(f"{owner}{name} {float(heads[site].temperature.log().mean().exp()):.3g}")
    return f"{rows}; chose {', '.join(chosen)}."
