"""One way to walk through tuples of tensors, data sets and loaders."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from .processes import Shard
from .tensors import (
    Data,
    Nest,
    as_tensors,
    count_rows,
    is_opaque,
    lengths_in,
    map_tensors,
    tensors_in,
)

Arguments = tuple[Nest, ...]
Arrange = Callable[[Data], Arguments]
"""Turns what the user gave, or what a loader yields, into the model's arguments."""
_EVERY_ROW = (loading.SequentialSampler, loading.RandomSampler, DistributedSampler)


class Batch(NamedTuple):
    """One batch's arguments, its size, and its rows' numbers.

    ``even_size`` is the size it would have, had the rows divided evenly between processes.
    """

    args: Arguments
    size: int
    even_size: float
    rows: Tensor | None = None


class TensorBatches:
    """Data held in memory. With ``batch_size=None`` they are one batch, and need no rows."""

    generator, is_one_shot = None, False

    def __init__(
        self,
        args: Arguments,
        batch_size: int | None,
        *,
        shuffle: bool,
        shard: Shard,
        fewest_rows: int = 1,
    ) -> None:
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
        self._sizes = [batch_size * shard.size] * full
        if rest:
            self._sizes.append(rest)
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
            order = torch.randperm(self.num_rows, generator=generator, device="cpu")
        else:
            order = torch.arange(self.num_rows, device="cpu")
        rank, size = self.shard.rank, self.shard.size
        order = order.to(next(tensors_in(self.args)).device)
        for chunk in order.split(self._sizes):
            rows = chunk if size == 1 else chunk[rank::size]
            count = rows.shape[0]
            if count:
                args = map_tensors(partial(take_rows, rows), self.args)
                yield Batch(args, count, chunk.shape[0] / size, rows)

    def some(self, count: int) -> Iterator[Batch]:
        """So many of the rows at random, the same each time and in every process."""
        args = map_tensors(partial(take_rows, _some(self.num_rows or 0, count)), self.args)
        return TensorBatches(args, self._sizes[0], shuffle=False, shard=Shard()).epoch()


def _some(total: int, count: int) -> Tensor:
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0), device="cpu")
    return order[:count].sort().values


def take_rows(rows: Tensor, tensor: Tensor) -> Tensor:
    if not tensor.dim():
        return tensor
    return tensor.index_select(0, rows.to(tensor.device))


class LoaderBatches:
    """A ``DataLoader``, or any other iterable of batches."""

    args, batched = None, True

    def __init__(self, loader: Iterable[Data], arrange: Arrange, *, numbered: bool = False) -> None:
        self.loader, self._arrange, self._numbered = loader, arrange, numbered
        self.num_rows, self.generator = rows_of(loader), getattr(loader, "generator", None)

    def __len__(self) -> int:
        """The number of batches, or 0 where it cannot be known in advance."""
        try:
            return len(self.loader)  # type: ignore[arg-type]
        except TypeError:
            return 0

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self.loader, Iterator)

    def first(self) -> Batch:
        """The first batch, which an iterator will still give again."""
        if not self.is_one_shot:
            batch, size = next(self.epoch()), getattr(self.loader, "batch_size", None)
            if size is not None and batch.size > size:  # An item holds many rows, as graphs do.
                self.num_rows = None
            return batch
        return next(self.peek(1))

    def peek(self, count: int) -> Iterator[Batch]:
        """An iterator's first batches, of so many rows, which it will still give again."""
        items, rows = [], 0
        while rows < count and (head := list(itertools.islice(self.loader, 1))):
            items += head
            rows += _count(self._arrange(head[0]))
        self.loader = itertools.chain(items, self.loader)
        return LoaderBatches(items, self._arrange).epoch()

    def epoch(self, number: int = 0, seed: int = 0) -> Iterator[Batch]:
        sampler = sampler_of(self.loader)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(number)
        empty = True
        for item in self.loader:
            empty = False
            rows, content = item if self._numbered else (None, item)
            args = self._arrange(content)
            count = _count(args)
            yield Batch(args, count, count, rows)
        if empty:
            raise ValueError(
                "The data gave no batch: they are empty, or an iterator that is exhausted. "
                "Pass a DataLoader or a list of batches, which can be read more than once."
            )

    def some(self, count: int) -> Iterator[Batch]:
        """About so many rows: at random if the loader can be indexed, and else its first."""
        loader: Data = self.loader
        if self.num_rows is not None and is_plain_loader(loader):
            rows = getattr(sampler_of(loader), "indices", range(self.num_rows))
            part = loading.Subset(loader.dataset, [int(rows[i]) for i in _some(len(rows), count)])
            alike = {"batch_size": loader.batch_sampler.batch_size, "collate_fn": loader.collate_fn}
            loader = rebuild_loader(loader, part, **alike)
        elif isinstance(loader, list):
            loader = [loader[i] for i in _some(len(loader), -(-count // self.first().size))]
        for batch in LoaderBatches(loader, self._arrange, numbered=self._numbered).epoch():
            yield batch
            if (count := count - batch.size) <= 0:
                return


def _count(args: Arguments) -> int:
    """The number of rows in a batch.

    Inputs that are a nest need no common first dimension: the targets have the rows.
    """
    if not args or isinstance(args[0], Tensor):
        return count_rows(args)
    return count_rows(args[-1]) if len(args) > 1 else max(lengths_in(args), default=1)


Batches = TensorBatches | LoaderBatches


def is_stream(data: Data) -> bool:
    """Whether ``data`` yields batches, as opposed to holding all the rows itself."""
    if isinstance(data, list):
        return bool(data) and all(map(_is_batch, data))
    if is_opaque(data):
        return True
    if isinstance(data, tuple | Mapping | Tensor | str) or hasattr(data, "__array__"):
        return False
    return isinstance(data, Dataset | Iterable)


def _is_batch(item: Data) -> bool:
    if is_opaque(item):
        return True
    converted = as_tensors(item) if isinstance(item, tuple | list | Mapping) else None
    return not isinstance(converted, Tensor) and next(tensors_in(converted), None) is not None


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
    data = [data] if is_opaque(data) else data
    if isinstance(data, Dataset):
        if isinstance(data, Sized) and not len(data):
            count_rows(())
        shuffle = training and not isinstance(data, IterableDataset)
        data = DataLoader(data, batch_size or 128, shuffle=shuffle)
    if shard.size > 1:
        data = share(data, shard, training)
    data = with_row_numbers(data) if numbered else data
    return LoaderBatches(data, arrange, numbered=numbered)


def first_rows(batches: Iterable[Batch], count: int) -> "LoaderBatches":
    """The first of ``batches`` that hold ``count`` rows between them, kept in memory."""
    kept, rows = [], 0
    for batch in batches:
        kept.append(batch.args)
        if (rows := rows + batch.size) >= count:
            break
    in_memory = LoaderBatches(kept, tuple)
    in_memory.num_rows = rows
    return in_memory


def with_row_numbers(data: Data) -> DataLoader:
    loader = _indexable(data, "bootstrap=True")
    pairs = loading.StackDataset(range(len(loader.dataset)), loader.dataset)  # type: ignore[arg-type]
    collate = partial(_collate_numbered, loader.collate_fn)
    return rebuild_loader(loader, pairs, batch_sampler=loader.batch_sampler, collate_fn=collate)


def in_order(data: Data, *, ordered: bool) -> Data:
    """A loader that gives each of its rows once, in their own order, if ``data`` is one.

    Where that cannot be arranged and the results are to be ``ordered``, this raises.
    """
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return data
    sampler, batcher = sampler_of(data), data.batch_sampler
    if is_plain_loader(data):
        assert isinstance(batcher, loading.BatchSampler)
        fixed = isinstance(sampler, loading.SequentialSampler | DistributedSampler | list | range)
        if fixed and not batcher.drop_last and not getattr(sampler, "shuffle", False):
            return data
        if isinstance(sampler, loading.RandomSampler | loading.WeightedRandomSampler):
            sampler = loading.SequentialSampler(data.dataset)  # type: ignore[arg-type]
        rows = getattr(sampler, "indices", sampler)
        if isinstance(sampler, loading.SubsetRandomSampler):
            part = loading.Subset(data.dataset, [int(row) for row in rows])  # type: ignore[union-attr]
            return rebuild_loader(
                data, part, batch_size=batcher.batch_size, collate_fn=data.collate_fn
            )
        alike = {"batch_size": batcher.batch_size, "collate_fn": data.collate_fn}
        data = rebuild_loader(data, data.dataset, sampler=sampler, **alike)
    if ordered and data.batch_sampler is not None and not isinstance(sampler, list | range):
        with torch.random.fork_rng(devices=[]):
            rows = [row for batch in data.batch_sampler for row in batch]
        if rows != sorted(set(rows)):
            raise ValueError(
                "The loader's sampler shuffles or repeats rows, so the predictions would not come "
                "in the data set's order. Use a loader without that sampler."
            )
    return data


def is_plain_loader(data: Data) -> bool:
    """Whether ``data`` is a loader that can be built again from its options."""
    stock = isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__
    return stock and type(data.batch_sampler) is loading.BatchSampler


def sampler_of(loader: Data) -> Sampler | None:
    return getattr(getattr(loader, "batch_sampler", None), "sampler", None)


def rows_of(loader: Data) -> int | None:
    """The size of the data behind a loader, where its sampler makes that certain."""
    sampler = sampler_of(loader)
    if isinstance(sampler, _EVERY_ROW):
        return len(loader.dataset)
    if isinstance(sampler, loading.SubsetRandomSampler):
        return len(sampler)
    return None


def _indexable(data: Data, purpose: str) -> DataLoader:
    if sampler_of(data) is None or isinstance(data.dataset, IterableDataset):
        raise TypeError(
            f"{purpose} has to know which row is which. Pass tensors, or a batching DataLoader "
            "over a data set that can be indexed."
        )
    return data


def can_share(data: Data) -> bool:
    """Whether it is known how to give each process its own part of ``data``."""
    if not is_stream(data) or isinstance(data, Dataset):
        return not isinstance(data, IterableDataset)
    return is_plain_loader(data) and isinstance(sampler_of(data), _EVERY_ROW)


def share(data: Data, shard: Shard, training: bool) -> DataLoader:
    """This process's part of a loader: padded to equal length for training, exact otherwise."""
    loader = _indexable(data, "Sharing the data between processes")
    sampler = sampler_of(loader)
    if training and isinstance(sampler, DistributedSampler):
        return loader
    if not isinstance(sampler, _EVERY_ROW):
        raise TypeError(
            f"A {type(sampler).__name__} cannot be shared between processes. "
            "Use a DistributedSampler, or the DataLoader's own sampler over a Subset."
        )
    plain = loader.batch_sampler
    if type(plain) is not loading.BatchSampler:
        raise TypeError(f"A {type(plain).__name__} cannot be shared between processes.")
    options = {"batch_size": plain.batch_size, "collate_fn": loader.collate_fn}
    if training:
        shuffle = isinstance(sampler, loading.RandomSampler)
        part: Sampler = DistributedSampler(loader.dataset, shard.size, shard.rank, shuffle=shuffle)
        return rebuild_loader(
            loader, loader.dataset, sampler=part, drop_last=plain.drop_last, **options
        )
    rows = range(shard.rank, len(loader.dataset), shard.size)  # type: ignore[arg-type]
    return rebuild_loader(loader, loading.Subset(loader.dataset, rows), **options)


def rebuild_loader(loader: DataLoader, dataset: Dataset, **options: Data) -> DataLoader:
    kept = ["num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"]
    kept += ["generator", "prefetch_factor", "persistent_workers"]
    return DataLoader(dataset, **{name: getattr(loader, name) for name in kept}, **options)


def _collate_numbered(collate: Callable[[list[Data]], Data], items: list[tuple[int, Data]]) -> Data:
    return torch.tensor([row for row, _ in items]), collate([item for _, item in items])
