"""A user's ``DataLoader``, built again: in order, numbered, or as one process's part."""

from collections.abc import Callable
from functools import partial

import torch
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Sampler

from .processes import Shard
from .tensors import Data

_EVERY_ROW = (loading.SequentialSampler, loading.RandomSampler, DistributedSampler)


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


def reads_every_row(loader: Data) -> bool:
    return isinstance(sampler_of(loader), _EVERY_ROW)
