"""How a user's inputs reach a network's ``forward``."""

import inspect
from collections.abc import Mapping

from torch import Tensor, nn

from .._data import Data, as_tensors
from .._foreign import Convolution


def network_inputs(net: nn.Module, x: Data) -> Data:
    """``x`` as tensors, in the form that the first layer evidently needs.

    Whole numbers become floats unless they may be tokens, and a vector becomes a column.
    """
    converted = as_tensors(x)
    first = net
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    is_dense = isinstance(first, nn.Linear | Convolution)
    if not isinstance(converted, Tensor):
        if is_dense and isinstance(converted, tuple | list):
            raise TypeError(
                f"The network takes one tensor, but was given {len(converted)} items as its input. "
                "predict takes the inputs alone; fit and evaluate take (x, y)."
            )
        return converted
    if converted.dim() == 1 and isinstance(first, nn.Linear) and first.in_features == 1:
        return network_inputs(net, converted[:, None])
    if converted.is_floating_point():
        return converted
    embeds = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules())
    return converted.double() if is_dense or (converted is not x and not embeds) else converted


def call_arguments(net: nn.Module, x: Data) -> tuple[tuple[Data, ...], dict[str, Data]]:
    """Tuples and mappings are unpacked where ``forward`` takes them that way."""
    if not isinstance(x, Tensor) and isinstance(x, Mapping | tuple | list):
        args, kwargs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})
        try:
            inspect.signature(net.forward).bind(*args, **kwargs)
        except TypeError:
            return (x,), {}
        return args, kwargs
    return (x,), {}
