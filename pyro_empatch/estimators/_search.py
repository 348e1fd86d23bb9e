"""How long to train, and which of two networks, as held-out rows decide.

A run is a ladder of calls of ``fit``, each twice as long as the last and with its own annealing.
So every rung is a finished fit that can be judged, and no length has to be guessed.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR

from .._guide import EnsemblePatchGuide
from .._model import LiftedModel
from ..training import fit
from ._rows import Rows, split

Pair = tuple[LiftedModel, EnsemblePatchGuide]
_WARM_UP, _BETAS = 0.05, (0.9, 0.95)
_FEWEST_STEPS, _PATIENCE, _TOLERANCE = 25, 2, 0.02


class Candidate(NamedTuple):
    """``share`` is its longest rung over the longest that is allowed."""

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


class Found(NamedTuple):
    """``pair`` has the calibration of ``judged``, its twin that trained only on ``train``."""

    pair: Pair
    judged: Pair
    train: Rows
    steps: int


def search(
    rows: Rows,
    build: Callable[[Rows, Candidate], Pair],
    calibrate: Callable[[Pair, Rows], float],
    most: int,
) -> Found:
    """The best rung, trained again on all rows. ``calibrate`` returns the NLL that it reaches."""
    train, held = split(rows)
    each = (_climb(build(train, c), train, held, calibrate, c, most) for c in CANDIDATES)
    best = min(each, key=lambda rung: rung.nll)
    model = best.before[0]
    model.num_data = len(rows.y)
    _train(best.before, rows, best.candidate, best.steps)
    model.likelihood = best.after[0].likelihood
    return Found(best.before, best.after, train, best.steps)


def _climb(
    pair: Pair,
    train: Rows,
    held: Rows,
    calibrate: Callable[[Pair, Rows], float],
    candidate: Candidate,
    most: float,
) -> _Rung:
    """A longer rung wins a near tie, since it gains more from the rows that are added at last."""
    most *= candidate.share
    halvings = min(max(int(math.log2(most / _FEWEST_STEPS)), 0), 5)
    best, lowest, worse = None, math.inf, 0
    for steps in (math.ceil(most / 2**power) for power in range(halvings, -1, -1)):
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
        patch_lr=candidate.rate,
        scheduler=partial(LambdaLR, lr_lambda=partial(_schedule, epochs * batches)),
        holdout=None,
        distributed=False,
        progress=False,
    )


def _schedule(steps: int, step: int) -> float:
    return min((step + 1) / (_WARM_UP * steps), 1) * (1 + math.cos(math.pi * step / steps)) / 2
