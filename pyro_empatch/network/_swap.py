"""Call a module with other tensors in place of some of its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

Place = tuple[dict[str, Any], str]
"""A module's table of parameters or of buffers, and a key in it."""


def place_of(net: nn.Module, name: str) -> Place:
    layer, _, attribute = name.rpartition(".")
    module = net
    for part in layer.split(".") if layer else ():
        module = module._modules[part]  # type: ignore[assignment]
    return (module._parameters if attribute in module._parameters else module._buffers), attribute


def call_with(
    module: nn.Module, swaps: Sequence[tuple[Place, Tensor]], args: Any, kwargs: Any
) -> Any:
    """What ``torch.func.functional_call`` does, with the names looked up in advance.

    Its checks cost as much on each call as a small network's forward pass.
    """
    originals = [table[key] for (table, key), _ in swaps]
    try:
        for (table, key), value in swaps:
            table[key] = value
        return module(*args, **kwargs)
    finally:
        for ((table, key), _), original in zip(swaps, originals, strict=True):
            table[key] = original
