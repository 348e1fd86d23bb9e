"""Nests of tensors and plain values, as JSON with the tensors beside it."""

from collections import Counter

import numpy as np
from torch import Tensor

from .._core.tensors import Json


def encode(item: object, tensors: dict[str, Tensor], folder: str = "training") -> Json:
    """JSON that keeps Python's types. Tensors move to that ``folder`` of ``tensors``."""
    if isinstance(item, Tensor):
        name = f"{folder}/{len(tensors)}"
        tensors[name] = item
        return {"tensor": name}
    if isinstance(item, np.ndarray):
        return {"array": [item.tolist(), item.dtype.name]}
    if isinstance(item, dict):
        pairs = [
            [encode(key, tensors, folder), encode(value, tensors, folder)]
            for key, value in item.items()
        ]
        return {"counter" if isinstance(item, Counter) else "dict": pairs}
    if isinstance(item, tuple | list):
        items = [encode(part, tensors, folder) for part in item]
        return {"tuple": items} if isinstance(item, tuple) else items
    if isinstance(item, np.generic):
        return item.item()
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise TypeError(
        f"The optimiser's or scheduler's state holds a {type(item).__name__}, which a checkpoint "
        "could only keep by pickling. Keep that state to tensors, numbers and containers."
    )


def decode(item: Json, tensors: dict[str, Tensor]) -> Json:
    """The nest that ``encode`` was given."""
    if isinstance(item, list):
        return [decode(part, tensors) for part in item]
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return np.array(*content)
    if kind == "tuple":
        return tuple(decode(content, tensors))
    mapping = dict(decode(content, tensors))
    return Counter(mapping) if kind == "counter" else mapping
