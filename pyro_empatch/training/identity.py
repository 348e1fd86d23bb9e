"""A digest of a run's data, by which a checkpoint or another process knows them again."""

from collections.abc import Sized
from typing import cast

from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from .._core.batches import Batches, LoaderBatches
from .._core.processes import randomness_kept
from .._core.tensors import Data, as_tensors, digest

_SAMPLED = 32


def identity_of(batches: Batches) -> str:
    """A digest of the data: of all that is in memory, or of a sample of a data set."""
    if batches.args is not None:
        return digest(batches.args)
    with randomness_kept(batches.generator, seed=0):
        return _of(cast(LoaderBatches, batches).loader)


def _of(data: Data) -> str:
    if isinstance(data, DataLoader):
        rows = getattr(getattr(data.batch_sampler, "sampler", None), "indices", ())
        return _of(data.dataset) + digest([int(row) for row in rows])
    if isinstance(data, Subset):
        return _of(data.dataset) + digest([int(row) for row in data.indices])
    if isinstance(data, TensorDataset | list):
        return digest(getattr(data, "tensors", data))
    if (
        not isinstance(data, Dataset)
        or isinstance(data, IterableDataset)
        or not isinstance(data, Sized)
    ):
        return ""  # Reading a stream might use it up.
    rows = list(range(0, len(data), len(data) // _SAMPLED + 1))
    items = data.__getitems__(rows) if hasattr(data, "__getitems__") else [data[i] for i in rows]
    return f"{len(data)}{digest(as_tensors(items))}"
