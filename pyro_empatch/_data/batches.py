"""One way to walk through tuples of tensors, data sets and loaders."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from .tensors import Data, as_tensors, check_finite, count_rows, lengths_in, map_tensors, tensors_in

_EVERY_ROW = (loading.SequentialSampler, loading.RandomSampler, DistributedSampler)
Arguments = tuple[Data, ...]
Arrange = Callable[[Data], Arguments]
"""Turns what the user gave, or what a loader yields, into the model's arguments."""


class Batch(NamedTuple):
    """``even_size`` is the size it would have, had the rows divided evenly between processes."""

    args: Arguments
    size: int
    even_size: float
    rows: Tensor | None = None


@dataclass(frozen=True)
class Shard:
    """This process's place among those that share the data."""

    rank: int = 0
    size: int = 1


class TensorBatches:
    """Data held in memory. With ``batch_size=None`` they are one batch, and need no rows."""

    generator = None

    def __init__(
        self,
        args: Arguments,
        batch_size: int | None,
        *,
        shuffle: bool,
        shard: Shard,
        fewest_rows: int = 1,
    ) -> None:
        check_finite(args)
        self.args, self.shuffle, self.shard = args, shuffle, shard
        self.batched = batch_size is not None
        if batch_size is None:
            lengths = lengths_in(args)
            if lengths and not any(lengths):
                count_rows(args)
            self.num_rows: int | None = lengths[-1] if lengths else None
            self._sizes = [self.num_rows or 1]
            return
        self.num_rows = count_rows(args)
        full, rest = divmod(self.num_rows, batch_size * shard.size)
        self._sizes = [batch_size * shard.size] * full + [rest] * bool(rest)
        if shuffle and full and 0 < rest < fewest_rows * shard.size:
            self._sizes[-2:] = [sum(self._sizes[-2:])]

    def __len__(self) -> int:
        return len(self._sizes)

    def first(self) -> Batch:
        return next(self.epoch())

    def epoch(self, number: int = 0, seed: int = 0) -> Iterator[Batch]:
        if not self.batched or self.num_rows is None:
            yield Batch(self.args, self._sizes[0], self._sizes[0])
            return
        if self.shuffle:
            generator = torch.Generator().manual_seed(seed + number)
            order = torch.randperm(self.num_rows, generator=generator)
        else:
            order = torch.arange(self.num_rows)
        rank, size = self.shard.rank, self.shard.size
        for chunk in order.split(self._sizes):
            rows = chunk if size == 1 else chunk[rank::size]
            count = rows.shape[0]
            if count:
                args = map_tensors(partial(_take, rows), self.args)
                yield Batch(args, count, chunk.shape[0] / size, rows)


def _take(rows: Tensor, tensor: Tensor) -> Tensor:
    if not tensor.dim():
        return tensor
    return tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))


class LoaderBatches:
    """A ``DataLoader``, or any other iterable of batches."""

    args, batched = None, True

    def __init__(self, loader: Iterable[Data], arrange: Arrange, *, numbered: bool = False) -> None:
        self.loader, self._arrange, self._numbered = loader, arrange, numbered
        self.num_rows, self.generator = _rows_of(loader), getattr(loader, "generator", None)

    def __len__(self) -> int:
        """The number of batches, or 0 where it cannot be known in advance."""
        try:
            return len(self.loader)  # type: ignore[arg-type]
        except TypeError:
            return 0

    def first(self) -> Batch:
        """The first batch, which an iterator will still give again."""
        if not isinstance(self.loader, Iterator):
            return next(self.epoch())
        head = list(itertools.islice(self.loader, 1))
        self.loader = itertools.chain(head, self.loader)
        return LoaderBatches(head, self._arrange).first()

    def epoch(self, number: int = 0, seed: int = 0) -> Iterator[Batch]:
        sampler = _sampler_of(self.loader)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number)
        empty = True
        for item in self.loader:
            empty = False
            rows, content = item if self._numbered else (None, item)
            args = self._arrange(content)
            check_finite(args)
            count = count_rows(args)
            yield Batch(args, count, count, rows)
        if empty:
            raise ValueError(
                "The data gave no batch: they are empty, or an iterator that is exhausted. "
                "Pass a DataLoader or a list of batches, which can be read more than once."
            )


Batches = TensorBatches | LoaderBatches


def is_stream(data: Data) -> bool:
    """Whether ``data`` yields batches, as opposed to holding all the rows itself."""
    if isinstance(data, list):
        return bool(data) and all(
            isinstance(item, tuple | list | Mapping)
            and not isinstance(as_tensors(item), Tensor)
            and next(tensors_in(as_tensors(item)), None) is not None
            for item in data
        )
    if isinstance(data, tuple | Mapping | Tensor | str) or hasattr(data, "__array__"):
        return False
    return isinstance(data, Dataset | Iterable)


def open_batches(
    data: Data,
    arrange: Arrange,
    batch_size: int | None,
    *,
    training: bool = False,
    shard: Shard = Shard(),
    numbered: bool = False,
    fewest_rows: int = 1,
) -> Batches:
    """Wrap ``data``. With ``numbered``, each batch says which rows of the whole it holds."""
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
    if not is_stream(data):
        return TensorBatches(
            arrange(data), batch_size, shuffle=training, shard=shard, fewest_rows=fewest_rows
        )
    if isinstance(data, Dataset):
        if isinstance(data, Sized) and not len(data):
            count_rows(())
        shuffle = training and not isinstance(data, IterableDataset)
        data = DataLoader(data, batch_size or 128, shuffle=shuffle)
    if shard.size > 1:
        data = _share(data, shard, training)
    if numbered:
        loader = _indexable(data, "bootstrap=True")
        pairs = loading.StackDataset(range(len(loader.dataset)), loader.dataset)  # type: ignore[arg-type]
        collate = partial(_collate_numbered, loader.collate_fn)
        data = _rebuild(loader, pairs, batch_sampler=loader.batch_sampler, collate_fn=collate)
    return LoaderBatches(data, arrange, numbered=numbered)


def hold_out(data: Data, arrange: Arrange, rows: int, count: int) -> tuple[Data, Data] | None:
    """The data without ``count`` of their ``rows``, and those: the same ones every time.

    None if the rows cannot be told apart, or are not that many.
    """
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(0), device="cpu")
    parts = order[count:].sort().values, order[:count]
    if not is_stream(data):
        args = arrange(data)
        if count_rows(args) != rows:
            return None
        kept, held = (map_tensors(partial(_take, part), args) for part in parts)
        return kept, held
    if isinstance(data, Dataset):
        if isinstance(data, IterableDataset) or not isinstance(data, Sized) or len(data) != rows:
            return None
        return loading.Subset(data, parts[0].tolist()), loading.Subset(data, parts[1].tolist())
    sampler = _sampler_of(data)
    plain = type(data) is DataLoader and type(data.batch_sampler) is loading.BatchSampler
    if not plain or _rows_of(data) != rows or getattr(sampler, "replacement", False):
        return None
    if isinstance(sampler, loading.RandomSampler) and len(sampler) != rows:
        return None
    indices = getattr(sampler, "indices", range(rows))
    kept, held = (
        loading.Subset(data.dataset, [int(indices[i]) for i in part.tolist()]) for part in parts
    )
    shuffle = getattr(sampler, "shuffle", not isinstance(sampler, loading.SequentialSampler))
    size, drops = data.batch_sampler.batch_size, data.batch_sampler.drop_last
    alike = {"batch_size": size, "collate_fn": data.collate_fn}
    return (
        _rebuild(data, kept, shuffle=shuffle, drop_last=drops, **alike),
        DataLoader(held, **alike),
    )


def _sampler_of(loader: Data) -> Sampler | None:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", None)


def _rows_of(loader: Data) -> int | None:
    """The size of the data behind a loader, where its sampler makes that certain."""
    sampler = _sampler_of(loader)
    if isinstance(sampler, _EVERY_ROW):
        return len(loader.dataset)
    if isinstance(sampler, loading.SubsetRandomSampler):
        return len(sampler)
    return None


def _indexable(data: Data, purpose: str) -> DataLoader:
    if _sampler_of(data) is None or isinstance(data.dataset, IterableDataset):
        raise TypeError(
            f"{purpose} has to know which row is which. Pass tensors, or a batching DataLoader "
            "over a data set that can be indexed."
        )
    return data


def _share(data: Data, shard: Shard, training: bool) -> DataLoader:
    """This process's part of a loader: padded to equal length for training, exact otherwise."""
    loader = _indexable(data, "Sharing the data between processes")
    sampler = _sampler_of(loader)
    if training and isinstance(sampler, DistributedSampler):
        return loader
    if not isinstance(sampler, _EVERY_ROW):
        raise TypeError(
            f"A {type(sampler).__name__} cannot be shared between processes. "
            "Use a DistributedSampler, or the DataLoader's own sampler over a Subset."
        )
    options = {"batch_size": loader.batch_size, "collate_fn": loader.collate_fn}
    if training:
        shuffle = isinstance(sampler, loading.RandomSampler)
        share: Sampler = DistributedSampler(loader.dataset, shard.size, shard.rank, shuffle=shuffle)
        return _rebuild(
            loader, loader.dataset, sampler=share, drop_last=loader.drop_last, **options
        )
    rows = range(shard.rank, len(loader.dataset), shard.size)  # type: ignore[arg-type]
    return _rebuild(loader, loading.Subset(loader.dataset, rows), **options)


def _rebuild(loader: DataLoader, dataset: Dataset, **options: Data) -> DataLoader:
    kept = ["num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"]
    kept += ["generator", "prefetch_factor", "persistent_workers"]
    return DataLoader(dataset, **{name: getattr(loader, name) for name in kept}, **options)


def _collate_numbered(collate: Callable[[list[Data]], Data], items: list[tuple[int, Data]]) -> Data:
    return torch.tensor([row for row, _ in items]), collate([item for _, item in items])
