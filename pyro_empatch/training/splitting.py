"""Set rows apart, so that those held out are new to a fit: no copies, and not mixed."""

import copy
import math
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._core.batches import Arrange, is_stream, select_rows, take_rows
from .._core.loaders import is_plain_loader, rebuild_loader, rows_of, sampler_of
from .._core.processes import randomness_kept
from .._core.targets import Weighted
from .._core.tensors import (
    Data,
    as_tensors,
    count_rows,
    digest,
    is_array,
    is_opaque,
    map_tensors,
    tensors_in,
)

_BEYOND_CHANCE = math.log(30)
_CHUNK, _SAMPLED = 2**22, 2048


class Parts(NamedTuple):
    """Data to train on, with their row ``numbers`` in the whole, and the data that are held out."""

    kept: Data
    held: Data
    numbers: Tensor


def distinct_rows(data: Data, arrange: Arrange, rows: int) -> Tensor | None:
    """For each of the ``rows``, the number of the distinct row of which it is a copy.

    None if the rows cannot be told apart, or are not that many.
    """
    if not is_stream(data):
        args = arrange(data)
        if count_rows(args) != rows:
            return None
        is_whole = not any(map(is_array, tensors_in(args, arrays=True)))
        keys = _content_keys(args) if is_whole else None
        keys = torch.arange(rows, device="cpu") if keys is None else keys
    elif isinstance(data, Dataset):
        indexed = isinstance(data, Sized) and not isinstance(data, IterableDataset)
        keys = _dataset_keys(data, {}) if indexed else None
    elif is_plain_loader(data) and rows_of(data) == rows:
        sampler = sampler_of(data)
        partial_draw = isinstance(sampler, loading.RandomSampler) and len(sampler) != rows
        redraws = partial_draw or getattr(sampler, "replacement", False)
        keys = None if redraws else _dataset_keys(data.dataset, {})[_indices_of(data)]
    else:
        keys = None
    if keys is None or len(keys) != rows:
        return None
    distinct, numbers = keys.unique(return_inverse=True)
    return numbers if len(distinct) < rows else torch.arange(rows, device="cpu")


def hold_out(
    data: Data, arrange: Arrange, distinct: Tensor, count: int, fold: int = 0, classes: bool = False
) -> Parts | None:
    """Set apart ``count`` ``distinct`` rows: the same ones each time, and others in each ``fold``.

    Data in memory come back arranged. If the targets are ``classes``, each keeps a row to train on,
    and the result is None where that leaves under half of the count.
    """
    generator = torch.Generator().manual_seed(0)
    order = torch.randperm(int(distinct.max()) + 1, generator=generator, device="cpu")
    places = order.roll(-fold * count).argsort()[distinct]
    if classes and (labels := _labels_of(data, arrange)) is not None and len(labels) == len(places):
        codes = labels.cpu().unique(return_inverse=True)[1]
        last = places.new_zeros(int(codes.max()) + 1).scatter_reduce(0, codes, places, "amax")
        places = places.masked_fill(torch.isin(places, last), count)
        if len(places[places < count].unique()) < count / 2:
            return None
    parts = (places >= count).nonzero()[:, 0], places.argsort(stable=True)[: (places < count).sum()]
    kept: Data
    held: Data
    if not is_stream(data):
        args = arrange(data)
        kept, held = (select_rows(args, part) for part in parts)
    elif isinstance(data, Dataset):
        kept, held = (loading.Subset(data, part.tolist()) for part in parts)
    else:
        kept, held = _split_loader(data, [_indices_of(data)[part].tolist() for part in parts])
    return Parts(kept, held, parts[0])


def _labels_of(data: Data, arrange: Arrange) -> Tensor | None:
    """Each row's one label, as far as that shows without loading the rows."""
    if isinstance(data, DataLoader | loading.Subset):
        rows = _indices_of(data) if isinstance(data, DataLoader) else list(map(int, data.indices))
        labels = _labels_of(data.dataset, arrange)
        return None if labels is None else labels[rows]
    if isinstance(data, loading.TensorDataset):
        given: Data = data.tensors[-1]
    else:
        given = as_tensors(getattr(data, "targets", None)) if is_stream(data) else arrange(data)[-1]
    given = given.targets if isinstance(given, Weighted) else given
    return given.flatten() if isinstance(given, Tensor) and given.numel() == len(given) else None


def _indices_of(loader: DataLoader) -> Tensor:
    indices = getattr(sampler_of(loader), "indices", range(rows_of(loader) or 0))
    return torch.tensor([int(row) for row in indices], device="cpu")


def _split_loader(data: Data, parts: list[list[int]]) -> tuple[DataLoader, DataLoader]:
    """A loader like ``data`` over the first part of its rows, and a plain one over the second."""
    sampler, collate = sampler_of(data), data.collate_fn
    kept, held = (loading.Subset(data.dataset, part) for part in parts)
    shuffle = getattr(sampler, "shuffle", not isinstance(sampler, loading.SequentialSampler))
    size, drops = min(data.batch_sampler.batch_size, len(kept)), data.batch_sampler.drop_last
    alike = {"batch_size": size, "shuffle": shuffle, "drop_last": drops, "collate_fn": collate}
    apart = partial(_collate_apart, collate) if _mixes_rows(collate, held) else collate
    return rebuild_loader(data, kept, **alike), DataLoader(held, size, collate_fn=apart)


def _mixes_rows(collate: Callable[[list[Data]], Data], rows: loading.Subset) -> bool:
    """Whether ``collate`` blends rows at random, as mixup and CutMix do."""

    def first_row(items: list[Data], seed: int) -> list[Tensor]:
        with randomness_kept(None, seed):
            batch = as_tensors(collate(copy.deepcopy(items)))
        return [] if is_opaque(batch) else [t[0] for t in tensors_in(batch) if t.dim()]

    def differ(first: list[Tensor], second: list[Tensor]) -> bool:
        alike = [a.shape for a in first] == [b.shape for b in second]
        return alike and digest(first) != digest(second)

    if collate is loading.default_collate or len(rows) < 4:
        return False
    with randomness_kept(None, 0):
        items = [rows[number] for number in range(4)]
    mixed = [first_row(items, seed) for seed in range(8)]
    alone = (first_row(items[:1] * 4, seed) for seed in range(8))
    return any(differ(mixed[0], other) for other in mixed) and any(map(differ, mixed, alone))


def _collate_apart(collate: Callable[[list[Data]], Data], items: list[Data]) -> Data:
    """The batch in which each row was blended only with itself."""
    pairs = [as_tensors(collate([item, copy.deepcopy(item)])) for item in items]
    columns = zip(*map(tensors_in, pairs), strict=True)
    joined = (
        torch.cat([t[:1] for t in column]) if column[0].dim() else column[0] for column in columns
    )
    return map_tensors(lambda _: next(joined), pairs[0])


def _dataset_keys(data: Data, met: dict[int, int]) -> Tensor:
    """A number for each row, which its copies share as far as that shows without loading it.

    ``met`` numbers the data sets in the order in which they are met, since one may recur.
    """
    if isinstance(data, loading.Subset):
        rows = torch.tensor([int(row) for row in data.indices], device="cpu")
        return _dataset_keys(data.dataset, met)[rows]
    if isinstance(data, loading.ConcatDataset):
        return torch.cat([_dataset_keys(part, met) for part in data.datasets])
    keys = _content_keys(data.tensors) if isinstance(data, loading.TensorDataset) else None
    if isinstance(data, list):
        with suppress(RuntimeError, TypeError):  # Its rows may differ in shape.
            keys = _content_keys(loading.default_collate(data))
    if keys is not None:
        return keys
    return torch.arange(len(data), device="cpu") + (met.setdefault(id(data), len(met)) << 32)


def _content_keys(nest: Data) -> Tensor | None:
    """A hash of each row; or None, if equal rows are no commoner than chance makes them.

    Few discrete features repeat in independent rows too, and those are no copies.
    """
    count, generator = count_rows(nest), torch.Generator().manual_seed(0)
    keys, log_chance = torch.zeros(count, dtype=torch.long, device="cpu"), 0.0
    tensors = [tensor.detach() for tensor in tensors_in(nest) if tensor.dim() and tensor.numel()]
    for tensor in tensors:
        step = max(_CHUNK * count // tensor.numel(), 1)
        odd = torch.randint(2**61, (2 * tensor[0].numel(),), generator=generator, device="cpu")
        for part, chunk in zip(keys.split(step), tensor.split(step), strict=True):
            bits = _bits(chunk)
            part += (bits * (2 * odd[: bits.shape[1]] + 1)).sum(1)
    repeats = keys.unique(return_counts=True)[1].double()
    if len(repeats) == count:
        return keys
    some = torch.randperm(count, generator=generator, device="cpu")[:_SAMPLED]
    for tensor in tensors:
        stride = tensor[0].numel() // _SAMPLED + 1
        bits = torch.cat([_bits(take_rows(rows, tensor))[:, ::stride] for rows in some.split(64)])
        ordered = bits.T.sort(1).values.contiguous()
        equal = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(
            ordered, ordered
        )
        log_chance += float((equal.double().mean(1) / len(some)).log().sum())
    log_found = math.log(float(repeats.square().sum()) / count**2)
    return keys if log_found > log_chance + _BEYOND_CHANCE else None


def _bits(rows: Tensor) -> Tensor:
    rows = torch.view_as_real(rows) if rows.is_complex() else rows.cpu()
    rows = rows.float().contiguous().view(torch.int32) if rows.is_floating_point() else rows
    return rows.reshape(len(rows), -1).to("cpu", torch.long)
