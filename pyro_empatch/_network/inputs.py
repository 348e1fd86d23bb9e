"""How a user's inputs reach a network's ``forward``."""

import inspect
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._data import GLOBAL_STATE, Data, as_tensors, is_opaque, lengths_in, seeded
from .._foreign import Convolution, is_traced, parameter_table
from .modes import module_mode

_takes: weakref.WeakKeyDictionary[nn.Module, dict[torch.dtype, bool]] = weakref.WeakKeyDictionary()


def network_inputs(net: nn.Module, x: Data) -> Data:
    """``x`` as tensors, in the form that the network evidently needs.

    Whole numbers become floats if it cannot take them, a vector becomes a column or a row, and a
    lone image becomes a batch.
    """
    x = as_tensors(x)
    first = net
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    is_dense = isinstance(first, nn.Linear | Convolution)
    if not isinstance(x, Tensor):
        if is_dense and isinstance(x, tuple | list):
            raise TypeError(
                f"The network takes one tensor, but was given {len(x)} items as its input. "
                "predict takes the inputs alone; fit and evaluate take (x, y)."
            )
        return x
    x = x if x.layout == torch.strided else x.to_dense()
    if x.dim() == 1 and not torch.jit.is_tracing():
        layer = next(
            (m for m in net.modules() if parameter_table(m).get("weight") is not None), net
        )
        layer = first if is_dense else layer
        width = getattr(layer, "in_features", getattr(layer, "num_features", None))
        x = x[:, None] if width == 1 and layer is first else x[None] if width == len(x) > 1 else x
    elif isinstance(first, Convolution) and x.dim() == len(first.kernel_size) + 1:
        x = x[None] if len(x) == first.in_channels else x
    if x.is_floating_point() or x.is_complex():
        return x
    return x.double() if is_dense or not _takes_whole_numbers(net, x) else x


def _takes_whole_numbers(net: nn.Module, x: Tensor) -> bool:
    if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules()) or is_traced():
        return True
    with GLOBAL_STATE:
        known = _takes.setdefault(net, {})
        if x.dtype not in known:
            like = next(net.parameters(), x.float()).detach()
            rows = x[:2].to(like.device)
            known[x.dtype] = _runs(net, rows) or not _runs(net, rows.to(like.dtype))
        return known[x.dtype]


def _runs(net: nn.Module, x: Tensor) -> bool:
    with torch.no_grad(), seeded(0), module_mode(net, training=False):
        try:
            net(x)
        except (RuntimeError, TypeError, ValueError):
            return False
    return True


def common_rows(x: Data) -> int | None:
    """The first dimension that all inputs share. Graphs, sets and packed sequences have none."""
    if isinstance(x, Tensor):
        return x.shape[0]
    lengths = set() if is_opaque(x) else set(lengths_in(x))
    return lengths.pop() if len(lengths) == 1 else None


def call_arguments(net: nn.Module, x: Data) -> tuple[tuple[Data, ...], dict[str, Data]]:
    """Tuples and mappings are unpacked where ``forward`` takes them that way."""
    if isinstance(x, Mapping | tuple | list) and not isinstance(x, nn.utils.rnn.PackedSequence):
        args, kwargs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})
        try:
            inspect.signature(net.forward).bind(*args, **kwargs)
        except TypeError:
            return (x,), {}
        return args, kwargs
    return (x,), {}
