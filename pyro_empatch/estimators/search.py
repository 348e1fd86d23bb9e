"""How long to train, and which of two networks, as held-out rows decide.

A run is a ladder of calls of ``fit``, each twice as long as the last and with its own annealing.
So every rung is a finished fit that can be judged, and no length has to be guessed.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR

from ..guide.guide import EnsemblePatchGuide
from ..network.lifted import LiftedModel
from ..training.fitting import fit
from .rows import Rows, folds

Pair = tuple[LiftedModel, EnsemblePatchGuide]
_WARM_UP, _BETAS = 0.05, (0.9, 0.95)
_FEWEST_STEPS, _PATIENCE, _TOLERANCE = 25, 2, 0.02
_ENOUGH = 190


class Candidate(NamedTuple):
    """A network to try, with its prior and its training.

    ``share`` is its longest rung over the longest that is allowed.
    """

    embedded: bool
    prior_scale: float
    share: float
    rate: float
    batch_size: int


CANDIDATES = (Candidate(False, 1.0, 0.25, 0.01, 256), Candidate(True, 5.0, 1.0, 0.015, 512))
"""A smooth network suits noisy tables, and a detailed one suits precise or large ones."""


@dataclass(frozen=True)
class _Rung:
    candidate: Candidate
    nll: float
    steps: int
    before: Pair
    after: Pair


def longest_rung(rows: int) -> int:
    return round(min(max(6 * rows, 100), 1600) * max(rows / 1000, 1) ** (1 / 3))


class Trial(NamedTuple):
    pair: Pair
    train: Rows
    held: Rows


class Found(NamedTuple):
    """``pair`` has seen all rows. It has the calibration of the first of ``trials``.

    The others repeat its training without other rows, and are trained only when they are read.
    """

    pair: Pair
    trials: Iterator[Trial]
    steps: int


def search(
    rows: Rows,
    build: Callable[[Rows, Candidate], Pair],
    calibrate: Callable[[Pair, Rows], float],
    most: int,
) -> Found:
    """The best rung, trained again on all rows. ``calibrate`` returns the NLL that it reaches."""
    splits = folds(rows)
    train, held = next(splits)
    each = (_climb(build(train, c), train, held, calibrate, c, most) for c in CANDIDATES)
    best = min(each, key=lambda rung: rung.nll)
    model = best.before[0]
    model.num_data = len(rows.y)
    _train(best.before, rows, best.candidate, best.steps)
    model.likelihood = best.after[0].likelihood

    def trials() -> Iterator[Trial]:
        """Until enough rows have been held out, or they have taken ``most`` steps."""
        yield Trial(best.after, train, held)
        for kept, left in islice(splits, min(_ENOUGH // len(held.y), most // (2 * best.steps))):
            pair = build(kept, best.candidate)
            for steps in _ladder(best.candidate, most):
                if steps <= best.steps:
                    _train(pair, kept, best.candidate, steps)
            yield Trial(pair, kept, left)

    return Found(best.before, trials(), best.steps)


def _ladder(candidate: Candidate, most: int) -> list[int]:
    longest = most * candidate.share
    halvings = min(max(int(math.log2(longest / _FEWEST_STEPS)), 0), 5)
    return [math.ceil(longest / 2**power) for power in range(halvings, -1, -1)]


def _climb(
    pair: Pair,
    train: Rows,
    held: Rows,
    calibrate: Callable[[Pair, Rows], float],
    candidate: Candidate,
    most: int,
) -> _Rung:
    """The best rung of one candidate's ladder.

    A longer rung wins a near tie, since it gains more from the rows that are added at last.
    """
    best, lowest, worse = None, math.inf, 0
    for steps in _ladder(candidate, most):
        before = copy.deepcopy(pair)
        _train(pair, train, candidate, steps)
        nll = calibrate(pair, held)
        lowest, worse = min(lowest, nll), worse + 1
        if best is None or nll < lowest + _TOLERANCE * min(100 / len(held.y), 1) ** 0.5:
            best, worse = _Rung(candidate, nll, steps, before, copy.deepcopy(pair)), 0
        elif worse == _PATIENCE:
            break
    assert best is not None
    return best


def _train(pair: Pair, rows: Rows, candidate: Candidate, steps: int) -> None:
    count = len(rows.y)
    batches = max(round(count / min(max(count / 4, candidate.batch_size), 1024)), 1)
    epochs = max(round(steps / batches), 1)
    fit(
        *pair,
        rows.data,
        epochs=epochs,
        batch_size=math.ceil(count / batches),
        optimizer=partial(torch.optim.Adam, lr=candidate.rate, betas=_BETAS, fused=True),
        scheduler=partial(LambdaLR, lr_lambda=partial(_factor, epochs * batches)),
        holdout=None,
        average=False,
        distributed=False,
        progress=False,
    )


def _factor(steps: int, step: int) -> float:
    return min((step + 1) / (_WARM_UP * steps), 1) * (1 + math.cos(math.pi * step / steps)) / 2
