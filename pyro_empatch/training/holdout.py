"""Which rows a run trains on, and how it scores on the others."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real

import torch
from torch import Tensor

from .._core.batches import (
    Arrange,
    Batches,
    LoaderBatches,
    can_share,
    first_rows,
    is_stream,
    open_batches,
)
from .._core.loaders import in_order
from .._core.processes import Shard, randomness_kept
from .._core.tensors import Data, digest
from .._program.calling import lifted_in, placed, with_targets
from .._program.record import Provenance
from .._program.tempering import temperable_sites
from ..network.layers import batch_norms
from ..network.lifted import LiftedModel
from ..prediction.batches import batches_for
from ..prediction.calibration import Calibrator, Score
from ..prediction.draws import Draws
from ..prediction.fit import Fit
from .identity import identity_of
from .options import check_holdout
from .policy import adaptive, is_network_mixture, is_sampled_network, learns_its_scale
from .splitting import distinct_rows, hold_out
from .tracing import trace_once

USUAL_BATCH_SIZE, PROBE_ROWS = 128, 256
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


@dataclass(frozen=True)
class TrainingData:
    """A fit's ``data``, and how its training batches are to be read."""

    fit: Fit
    data: Data
    batch_size: int | None
    shard: Shard
    numbered: bool = False

    @property
    def arrange(self) -> Arrange:
        return with_targets(self.fit.model, self.fit.columns, learn=True)

    def open(self, data: Data, arrange: Arrange) -> Batches:
        lifted = self.fit.lifted
        batches = open_batches(
            data,
            arrange,
            self.batch_size,
            training=True,
            shard=self.shard,
            numbered=self.numbered,
            fewest_rows=2 if lifted and batch_norms(lifted.net) else 1,
        )
        if self.shard.size > (batches.num_rows or self.shard.size):
            raise ValueError(f"{self.shard.size} processes cannot share {batches.num_rows} rows.")
        return batches

    def whole(self) -> Batches:
        return self.open(self.data, self.arrange)


def split_rows(source: TrainingData, holdout: Data) -> Split:
    """The rows as ``holdout`` divides them."""
    fit = source.fit
    if isinstance(holdout, str):
        return _automatic(source) or Split(source.whole())
    if holdout is None or (isinstance(holdout, Real) and holdout == 0):
        return Split(source.whole())
    if isinstance(holdout, Iterator):
        raise ValueError("holdout is read many times. Pass a DataLoader or a list of batches.")
    if fit.lifted is None and not _find_heads(source):
        raise TypeError(
            "holdout needs a model made by lift; or one that observes rows under a distribution "
            "with logits or a scale, has no latent for each row, and whose guide is no posterior."
        )
    split = None
    if not isinstance(holdout, Real):
        held = batches_for(fit, holdout, source.batch_size)
        split = Split(source.whole(), held, identity_of(held))
    elif (distinct := _distinct(source)) is not None:
        count = max(int(float(holdout) * (int(distinct.max()) + 1)), 1)
        split = _carve(source, distinct, count)
    if split is None:
        raise ValueError(
            "A share of the rows can be held out only of num_data rows in tensors, or in a "
            "DataLoader that reads a data set's rows alike, and never a class's only row. Pass "
            "holdout=(x, y) instead."
        )
    if not _count_targets(fit, split):
        raise ValueError("Every target of the held-out rows is missing. Hold out others.")
    return split


def split_for_a_loop(
    fit: Fit, data: Data, holdout: Data, batch_size: int | None, shard: Shard
) -> Split:
    """The rows of a loop that belongs to the user, which makes no trial runs."""
    check_holdout(holdout)
    if isinstance(holdout, str):
        raise ValueError(
            "A Recipe cannot hold out rows unless your loop leaves them out. Pass "
            "holdout=(x_held, y_held), or a share such as 0.1 and train on recipe.batches()."
        )
    if isinstance(data, Iterator):
        raise ValueError(
            "A Recipe reads some of the data itself, which would use up an iterator. Pass tensors, "
            "a DataLoader or a list of batches."
        )
    size = USUAL_BATCH_SIZE if batch_size is None and fit.lifted else batch_size
    source = TrainingData(fit, data, size, shard if can_share(data) else Shard())
    with fit.columns.unless_refused(), randomness_kept(getattr(data, "generator", None)):
        split = split_rows(source, holdout)
        split.train.first()  # It may show that a loader's items hold many rows each.
    if fit.lifted is not None and split.train.num_rows and not split.carved and shard.size == 1:
        check_num_data(fit.lifted, split.train.num_rows)
    return split


def check_num_data(model: LiftedModel, num_rows: int, slack: int = 0) -> None:
    """Raise unless ``num_data`` is the number of rows, less a stream's dropped ``slack``."""
    if not num_rows <= model.num_data <= num_rows + slack:
        raise ValueError(
            f"The model was lifted with num_data={model.num_data}, but the data have {num_rows} "
            f"rows, so the prior would get the wrong weight. Lift it with num_data={num_rows}, "
            f"or go on from this fit by setting model.num_data = {num_rows}. To weaken or "
            "strengthen the prior, use prior_scale."
        )


def probe_of(batches: Batches) -> Batches:
    """A few of the training rows, kept in memory."""
    if not batches.batched:
        return batches
    if isinstance(batches, LoaderBatches) and batches.is_one_shot:
        return first_rows(batches.peek(PROBE_ROWS), PROBE_ROWS)
    with randomness_kept(batches.generator, seed=0):
        return first_rows(batches.epoch(), PROBE_ROWS)


def _automatic(source: TrainingData) -> Split | None:
    """3√N of N distinct rows, or folds if those are too few. None if they decide nothing."""
    fit = source.fit
    if fit.lifted is not None:
        decides = any(adaptive(fit)) or any(head.tempers for head in fit.heads.values())
        return _carve_or_fold(source) if is_network_mixture(fit) and decides else None
    if not is_sampled_network(fit):
        return None
    # A hand-written model may take arguments that are not rows, or insist on their number.
    with suppress(ValueError, RuntimeError, IndexError, AssertionError):
        if _find_heads(source) and (split := _carve_or_fold(source)) is not None:
            return split
    fit.record.heads = {}
    return None


def _find_heads(source: TrainingData) -> bool:
    """Give a hand-written model's observed sites a temperature, and say whether any takes one."""
    fit = source.fit
    if learns_its_scale(fit) or lifted_in(fit.model) is not None:
        return False
    with randomness_kept(getattr(source.data, "generator", None)):
        args = placed(fit.model, source.whole().first().args)
        trace = trace_once(fit.model, fit.guide, args).model
    (rows := Provenance()).note_local_latents(trace, args)
    if not rows.local:
        fit.record.heads = temperable_sites(trace) | fit.record.heads
    return bool(fit.record.heads)


def _carve_or_fold(source: TrainingData) -> Split | None:
    if (distinct := _distinct(source)) is None:
        return None
    rows = int(distinct.max()) + 1
    count = min(rows // 10, int(3 * math.sqrt(rows)), _MOST)
    if count >= _FEWEST:
        split = _carve(source, distinct, count)
        if split is None or _count_targets(source.fit, split) >= _FEWEST / 2:
            return split
    if rows < 2 * _FOLDS * source.shard.size:
        return None
    folds, targets = list[Split](), 0
    while len(folds) < _MOST_FOLDS and targets < _ENOUGH:
        fold = _carve(source, distinct, math.ceil(rows / _FOLDS), len(folds))
        if fold is None or not (labelled := _count_targets(source.fit, fold)):
            return None
        folds.append(fold)
        targets += min(labelled, math.ceil(rows / _FOLDS))
    return Split(source.whole(), folds=folds)


def _distinct(source: TrainingData) -> Tensor | None:
    lifted = source.fit.lifted
    rows = source.whole().num_rows if lifted is None else lifted.num_data
    return None if rows is None else distinct_rows(source.data, source.arrange, rows)


def _carve(source: TrainingData, distinct: Tensor, count: int, fold: int = 0) -> Split | None:
    if count > distinct.max():
        return None
    classes = source.fit.lifted is not None and source.fit.lifted.likelihood.name == "categorical"
    if (parts := hold_out(source.data, source.arrange, distinct, count, fold, classes)) is None:
        return None
    arrange: Arrange = source.arrange if is_stream(source.data) else tuple
    held = open_batches(in_order(parts.held, ordered=False), arrange, source.batch_size)
    with randomness_kept(held.generator, seed=0):
        name = digest([batch.args[-1] for batch in held.epoch()])
    train = source.open(parts.kept, arrange)
    return Split(train, held, name, parts.numbers, carved=True) if len(train) else None


def _count_targets(fit: Fit, split: Split) -> int:
    """The most held-out targets that any head has. Scoring them also checks them."""
    assert split.held is not None
    return max(score.targets for score in score_heads(fit, split.held, 1).values())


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
    return names if len(names) == 1 else Draws(fit, 1).sites(rows.first().args)


def total_nll(scores: HeadScores) -> float:
    return sum(score.nll for score in scores.values())
