"""Where σ is set: the gains' noise follows the gap between training and held-out rows.

    gap = 1 − training NLL / held-out NLL        (``Score.gap_to``, which also takes densities)
    spread ← (spread + gap) / 2
    σ = WIDEST_SIGMA × spread

The guide holds the result, which its components' ``set_spread`` assigns.
"""

import itertools
from dataclasses import dataclass, field
from statistics import fmean

from .._core.batches import Batches, first_rows
from .._core.processes import Shard, all_gather, randomness_kept
from ..guide.start import RESTING_SPREAD
from ..prediction.fit import Fit
from .holdout import PROBE_ROWS, HeadScores, score_heads
from .policy import set_spread

_CHECK_COST = 0.08
"""The rows on which the gap is measured, as a share of those that are trained on meanwhile."""
_FEWEST_CHECKS, _MOST_CHECKS = 10, 25
_FEWEST_TRAINED = 64


def overfitting_gap(held: HeadScores, trained: HeadScores) -> float:
    """How far the fit overfits, from 0 to 1: the share of new rows' error that its own lack."""
    gaps = [held[s].gap_to(trained[s]) for s in held if held[s].targets and trained[s].targets]
    return fmean(gaps or [0.0])


def predictive_spread(trained: float) -> float:
    """The spread to predict with. It is narrower than the noise that regularised training."""
    return max(trained / 2, RESTING_SPREAD)


@dataclass
class NoiseSchedule:
    """The ``spread`` for the next epoch, and the ``spreads`` and ``sigmas`` of those so far.

    The spread runs from 0 to 1, and scales the gains' σ and their offsets.
    """

    spread: float = 0.0
    spreads: list[float] = field(default_factory=list)
    sigmas: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class GapMeter:
    """A few ``trained`` and ``held`` rows, which are scored after every ``interval`` epochs."""

    trained: Batches
    held: Batches
    interval: int

    @staticmethod
    def over(trained: Batches, held: Batches, num_rows: int, epochs: int) -> "GapMeter":
        """The meter for so many ``epochs``, each of ``num_rows``."""
        with randomness_kept(held.generator, seed=0):
            stride = max((held.num_rows or 0) // (2 * PROBE_ROWS), 1)
            watched = first_rows(itertools.islice(held.epoch(), 0, None, stride), 2 * PROBE_ROWS)
        # The held-out rows' loss varies more, so further training rows would add little.
        trained = first_rows(trained.epoch(), max((watched.num_rows or 0) // 2, _FEWEST_TRAINED))
        measured = (watched.num_rows or 0) + (trained.num_rows or 0)
        affordable = round(measured / (_CHECK_COST * num_rows))
        interval = min(max(affordable, epochs // _MOST_CHECKS), epochs // _FEWEST_CHECKS)
        return GapMeter(trained, watched, max(interval, 1))

    def next_spread(self, fit: Fit, spread: float, shard: Shard) -> float:
        """The spread halfway from this one to the mean network's gap."""
        set_spread(fit, 0.0)
        gap = overfitting_gap(score_heads(fit, self.held, 1), score_heads(fit, self.trained, 1))
        return (spread + all_gather(gap, shard)[0]) / 2
