"""Which rows a run trains on, and how it scores on the others."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Real
from statistics import fmean

import torch
from torch import Tensor

from .._core.batches import Batches, in_order, is_stream, open_batches
from .._core.processes import Shard, randomness_kept
from .._core.splitting import distinct_rows, hold_out
from .._core.tensors import Data, digest
from .._program.calling import with_targets
from ..network.layers import batch_norms
from ..prediction.batches import BatchPredictor, batches_for
from ..prediction.calibration import Calibrator, Score
from ..prediction.fit import Fit
from ..prediction.plan import Plan
from .checkpoint import identity_of
from .options import Options

_FEWEST, _MOST = 50, 1000
_FOLDS, _MOST_FOLDS, _ENOUGH = 5, 3, 100
HeadScores = dict[str, Score]
"""For each head that the network gives in evaluation."""


@dataclass
class Split:
    """``train`` and ``held`` rows, or else all rows, and ``folds`` on which to try the run first.

    ``numbers`` are the training rows' in the whole data. ``name`` is a digest of the held-out
    rows. They are ``carved`` if they were part of the training data.
    """

    train: Batches
    held: Batches | None = None
    name: str | None = None
    numbers: Tensor | None = None
    carved: bool = False
    folds: list["Split"] = field(default_factory=list)


def split_rows(fit: Fit, data: Data, options: Options, shard: Shard) -> Split:
    """The rows as ``options.holdout`` divides them."""
    if options.epochs != 1 and any(isinstance(d, Iterator) for d in (data, options.validation)):
        raise ValueError(
            "An iterator is exhausted after one epoch. Pass a DataLoader or a list of batches."
        )
    option = options.holdout
    if isinstance(option, str):
        return _automatic(fit, data, options, shard) or Split(_open(fit, data, options, shard))
    if option is None or (isinstance(option, Real) and option == 0):
        return Split(_open(fit, data, options, shard))
    if fit.lifted is None:
        raise TypeError("holdout needs a model made by lift.")
    if isinstance(option, Iterator):
        raise ValueError("holdout is read many times. Pass a DataLoader or a list of batches.")
    found = None
    if isinstance(option, Real):
        if (distinct := _distinct(fit, data)) is not None:
            count = max(int(float(option) * (int(distinct.max()) + 1)), 1)
            found = _carve(fit, data, options, shard, distinct, count)
    else:
        held = batches_for(fit, option, options.batch_size)
        found = Split(_open(fit, data, options, shard), held, identity_of(held))
    if found is None:
        raise ValueError(
            "A share of the rows can be held out only of num_data rows in tensors, or in a "
            "DataLoader that reads a data set's rows alike. Pass holdout=(x, y) instead."
        )
    if not _count_targets(fit, found):
        raise ValueError("Every target of the held-out rows is missing. Hold out others.")
    return found


def _automatic(fit: Fit, data: Data, options: Options, shard: Shard) -> Split | None:
    """3√N of N distinct rows, or folds if those are too few. None if they decide nothing."""
    if fit.lifted is None or not fit.is_mixture:
        return None
    decides = any(fit.adaptive) or any(head.tempers for head in fit.heads.values())
    if not decides or (distinct := _distinct(fit, data)) is None:
        return None
    rows = int(distinct.max()) + 1
    count = min(rows // 10, int(3 * math.sqrt(rows)), _MOST)
    if count >= _FEWEST:
        found = _carve(fit, data, options, shard, distinct, count)
        if found is None or _count_targets(fit, found) >= _FEWEST / 2:
            return found
    if rows < 2 * _FOLDS * shard.size:
        return None
    folds, targets = list[Split](), 0
    while len(folds) < _MOST_FOLDS and targets < _ENOUGH:
        fold = _carve(fit, data, options, shard, distinct, math.ceil(rows / _FOLDS), len(folds))
        if fold is None or not (labelled := _count_targets(fit, fold)):
            return None
        folds.append(fold)
        targets += min(labelled, math.ceil(rows / _FOLDS))
    return Split(_open(fit, data, options, shard), folds=folds)


def _distinct(fit: Fit, data: Data) -> Tensor | None:
    assert fit.lifted is not None
    return distinct_rows(
        data, with_targets(fit.model, fit.columns, learn=True), fit.lifted.num_data
    )


def _carve(
    fit: Fit,
    data: Data,
    options: Options,
    shard: Shard,
    distinct: Tensor,
    count: int,
    fold: int = 0,
) -> Split | None:
    if count > distinct.max():
        return None
    arrange = with_targets(fit.model, fit.columns, learn=True)
    parts = hold_out(data, arrange, distinct, count, fold)
    streamed = is_stream(data)
    held = open_batches(
        in_order(parts.held, ordered=False), arrange if streamed else tuple, options.batch_size
    )
    with randomness_kept(held.generator, seed=0):
        name = digest([batch.args[1] for batch in held.epoch()])
    train = _open(fit, parts.kept, options, shard, arranged=not streamed)
    return Split(train, held, name, parts.numbers, carved=True) if len(train) else None


def _count_targets(fit: Fit, rows: Split) -> int:
    """The most held-out targets that any head has. Scoring them also checks them."""
    assert rows.held is not None
    return max(score.targets for score in score_heads(fit, rows.held, 1).values())


def _open(fit: Fit, data: Data, options: Options, shard: Shard, arranged: bool = False) -> Batches:
    batches = open_batches(
        data,
        tuple if arranged else with_targets(fit.model, fit.columns, learn=True),
        options.batch_size,
        training=True,
        shard=shard,
        numbered=options.bootstrap,
        fewest_rows=2 if fit.lifted and batch_norms(fit.lifted.net) else 1,
    )
    if shard.size > (batches.num_rows or shard.size):
        raise ValueError(f"{shard.size} processes cannot share {batches.num_rows} rows.")
    return batches


@torch.no_grad()
def score_heads(
    fit: Fit, rows: Batches, draws: int | None, *, tempered: bool = False
) -> HeadScores:
    """Each head's score on ``rows``: if ``tempered``, at its best temperature."""
    with randomness_kept(rows.generator, seed=0):
        return {
            s: Calibrator(fit, rows, draws, s).score(tempered=tempered)
            for s in active_heads(fit, rows)
        }


def active_heads(fit: Fit, rows: Batches) -> list[str]:
    names = list(fit.heads)
    return names if len(names) == 1 else BatchPredictor(fit, 1, Plan(0)).sites(rows.first().args)


def total_nll(found: HeadScores) -> float:
    return sum(score.nll for score in found.values())


def overfitting_gap(held: HeadScores, trained: HeadScores) -> float:
    """How far the fit overfits, from 0 to 1: the share of new rows' error that its own lack."""
    each = [held[s].gap_to(trained[s]) for s in held if held[s].targets and trained[s].targets]
    return fmean(each or [0.0])
