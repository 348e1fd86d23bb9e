"""Saved state: one versioned safetensors file. ``docs/files.md`` describes the format."""

from ._fits import Source, resolve
from ._model import Model
from ._storage import Location, pack, read, unpack, write

__all__ = ["load", "save"]


def save(path: Location, model: Model, guide: Source, *, patch_only: bool = False) -> None:
    """Write the model and guide to one safetensors file, with no pickle and no training data.

    :param patch_only: leave out the network's own parameters, and keep their fingerprint.
    """
    write(path, *pack(resolve(model, guide), patch_only=patch_only))


def load(path: Location, model: Model, guide: Source) -> None:
    """Fill a model and guide, built as the saved ones were, from a file or a checkpoint.

    It needs no data. The file's weights, σ, coupling and prior scale replace those given to the
    constructors. If the file does not fit, nothing is changed.
    """
    unpack(path, resolve(model, guide), *read(path))
