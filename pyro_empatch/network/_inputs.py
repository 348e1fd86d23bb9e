"""How a user's inputs reach a network's ``forward``."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from .._data.tensors import as_tensors


def network_inputs(net: nn.Module, x: Any) -> Any:
    """``x`` as tensors. A table of whole numbers becomes floats, unless it may hold tokens."""
    converted = as_tensors(x)
    if not isinstance(converted, Tensor) or converted.is_floating_point():
        return converted
    first = net
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    needs_floats = isinstance(first, nn.Linear | nn.modules.conv._ConvNd)
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules())
    return converted.double() if needs_floats or (converted is not x and not embeds) else converted


def call_arguments(net: nn.Module, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Tuples and mappings are unpacked where ``forward`` takes them that way."""
    if not isinstance(x, Tensor) and isinstance(x, Mapping | tuple | list):
        args, kwargs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})
        try:
            inspect.signature(net.forward).bind(*args, **kwargs)
        except TypeError:
            return (x,), {}
        return args, kwargs
    return (x,), {}
