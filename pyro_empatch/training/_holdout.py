"""Which rows a run trains on, and which it leaves to judge it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Real

from torch import Tensor

from .._data import Batches, Data, Shard, digest, hold_out, in_order, is_stream, open_batches
from .._fits import Fit, batches_for
from .._model import with_targets
from .._network import batch_norms
from ._checkpoint import randomness_kept
from ._identity import identity_of
from ._options import Options
from ._scores import scores

_FEWEST, _MOST = 50, 1000
_FOLDS, _MOST_FOLDS, _ENOUGH = 5, 3, 100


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


def is_mixture(fit: Fit) -> bool:
    """Whether this is a lifted network under our guide, and more than a point estimate."""
    own = fit.components
    if fit.lifted is None or own is None:
        return False
    return own.mixture.num_components > 1 or bool(own.gains())


def split(fit: Fit, data: Data, options: Options, shard: Shard) -> Split:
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
    if isinstance(option, Real):
        found = _carve(fit, data, options, shard, max(int(float(option) * fit.lifted.num_data), 1))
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
    """3√N of N rows, or folds if that would be too few. None if they would decide nothing."""
    if fit.lifted is None or fit.components is None or not is_mixture(fit):
        return None
    rows, heads = fit.lifted.num_data, fit.lifted.likelihood.heads().values()
    if not (any(fit.components.adaptive) or any(head.tempers for head in heads)):
        return None
    count = min(rows // 10, int(3 * math.sqrt(rows)), _MOST)
    if count >= _FEWEST:
        found = _carve(fit, data, options, shard, count)
        if found is None or _count_targets(fit, found) >= _FEWEST / 2:
            return found
    if rows < 2 * _FOLDS * shard.size:
        return None
    folds, targets = list[Split](), 0
    while len(folds) < _MOST_FOLDS and targets < _ENOUGH:
        fold = _carve(fit, data, options, shard, math.ceil(rows / _FOLDS), len(folds))
        if fold is None or not (own := _count_targets(fit, fold)):
            return None
        folds.append(fold)
        targets += min(own, math.ceil(rows / _FOLDS))
    return Split(_open(fit, data, options, shard), folds=folds)


def _carve(
    fit: Fit, data: Data, options: Options, shard: Shard, count: int, fold: int = 0
) -> Split | None:
    assert fit.lifted is not None
    arrange = with_targets(fit.model, fit.columns, learn=True)
    if (parts := hold_out(data, arrange, fit.lifted.num_data, count, fold)) is None:
        return None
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
    return max(score.targets for score in scores(fit, rows.held, 1).values())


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
