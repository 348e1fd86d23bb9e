"""One way to walk through tuples of tensors, data sets and loaders."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .loaders import (
    is_plain_loader,
    reads_every_row,
    rebuild_loader,
    rows_of,
    sampler_of,
    share,
    with_row_numbers,
)
from .processes import Shard
from .tensors import (
    Data,
    Nest,
    as_tensors,
    count_rows,
    is_array,
    is_opaque,
    lengths_in,
    map_tensors,
    tensors_in,
)

Arguments = tuple[Nest, ...]
Arrange = Callable[[Data], Arguments]
"""Turns what the user gave, or what a loader yields, into the model's arguments."""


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
        order = order.to(next(tensors_in(self.args), order).device)
        for chunk in order.split(self._sizes):
            rows = chunk if size == 1 else chunk[rank::size]
            count = rows.shape[0]
            if count:
                yield Batch(select_rows(self.args, rows), count, chunk.shape[0] / size, rows)

    def some(self, count: int) -> Iterator[Batch]:
        """So many of the rows at random, the same each time and in every process."""
        args = select_rows(self.args, _some(self.num_rows or 0, count))
        return TensorBatches(args, self._sizes[0], shuffle=False, shard=Shard()).epoch()


def _some(total: int, count: int) -> Tensor:
    order = torch.randperm(total, generator=torch.Generator().manual_seed(0), device="cpu")
    return order[:count].sort().values


def select_rows(nest: Data, rows: Tensor) -> Data:
    """Those ``rows`` of each tensor, array and frame in the nest."""
    if isinstance(nest, Tensor):
        return take_rows(rows, nest)
    if type(nest) in (tuple, list):
        return type(nest)(select_rows(item, rows) for item in nest)
    if isinstance(nest, Mapping):
        return {key: select_rows(value, rows) for key, value in nest.items()}
    if is_array(nest) and lengths_in(nest):
        return (nest.iloc if hasattr(nest, "iloc") else nest)[rows.cpu().numpy()]
    return map_tensors(partial(take_rows, rows), nest)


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
        self._rows_read = 0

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
        total = 0
        for item in self.loader:
            rows, content = item if self._numbered else (None, item)
            args = self._arrange(content)
            total += (count := _count(args))
            yield Batch(args, count, count, rows)
        self._rows_read = total
        if not total:
            raise ValueError(
                "The data gave no batch: they are empty, or an iterator that is exhausted. "
                "Pass a DataLoader or a list of batches, which can be read more than once."
            )

    def some(self, count: int) -> Iterator[Batch]:
        """About so many rows, at random from all. A stream is read to its end for them."""
        loader: Data = self.loader
        if self.num_rows is None or not is_plain_loader(loader):
            total = self._rows_read or sum(batch.size for batch in self.epoch())
            return self.epoch() if total <= count else _joined(_sifted(self.epoch(), total, count))
        rows = getattr(sampler_of(loader), "indices", range(self.num_rows))
        part = loading.Subset(loader.dataset, [int(rows[i]) for i in _some(len(rows), count)])
        alike = {"batch_size": loader.batch_sampler.batch_size, "collate_fn": loader.collate_fn}
        loader = rebuild_loader(loader, part, **alike)
        return LoaderBatches(loader, self._arrange, numbered=self._numbered).epoch()


def _sifted(batches: Iterable[Batch], total: int, count: int) -> Iterator[tuple[Batch, int]]:
    """Each batch's part in ``count`` of the ``total`` rows, with the size that it may be joined to.

    Batches that cannot be cut into rows come whole, evenly spaced.
    """
    chosen, end, taken = _some(total, count), 0, 0
    for batch in batches:
        start, end = end, end + batch.size
        if _has_rows(batch.args, batch.size):
            if len(rows := chosen[(start <= chosen) & (chosen < end)] - start):
                yield Batch(select_rows(batch.args, rows), len(rows), len(rows)), batch.size
        elif taken <= start * count / total:
            taken += batch.size
            yield batch, 0


def _has_rows(nest: object, count: int) -> bool:
    if isinstance(nest, Tensor):
        return nest.shape[:1] == (count,)
    parts = list(nest.values()) if isinstance(nest, Mapping) else nest
    is_plain = isinstance(parts, tuple | list) and not is_opaque(nest)
    return is_plain and all(_has_rows(part, count) for part in cast(Sequence[object], parts))


def _joined(parts: Iterable[tuple[Batch, int]]) -> Iterator[Batch]:
    """Small batches whose rows have one shape, joined up to the size that comes with them."""
    held: Batch | None = None
    for batch, most in parts:
        if held is not None and held.size + batch.size <= most and _shapes(held) == _shapes(batch):
            size = held.size + batch.size
            batch = Batch(concatenated([held.args, batch.args]), size, size)
        elif held is not None:
            yield held
        held = batch
    if held is not None:
        yield held


def _shapes(batch: Batch) -> list[torch.Size]:
    return [tensor.shape[1:] for tensor in tensors_in(batch.args)]


def concatenated(batches: Sequence[Arguments]) -> Arguments:
    """The rows of several batches as one."""
    if any(map(is_array, tensors_in(batches[0], arrays=True))):
        raise TypeError("This model takes frames or arrays. Pass them whole, and not in batches.")
    by_tensor = zip(*map(tensors_in, batches), strict=True)
    whole = iter([torch.cat(parts) if parts[0].dim() else parts[0] for parts in by_tensor])
    return map_tensors(lambda _: next(whole), batches[0])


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


def can_share(data: Data) -> bool:
    """Whether it is known how to give each process its own part of ``data``."""
    if not is_stream(data) or isinstance(data, Dataset):
        return not isinstance(data, IterableDataset)
    return is_plain_loader(data) and reads_every_row(data)
