"""Recognise kinds of layer by their type."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from .._foreign import BatchNorm, TrackingNorm, parameter_table, pyro_samples

_NORM_CLASS = re.compile(r"(Layer|RMS|Rms|Group|Batch|Instance)Norm")


def is_norm(module: nn.Module) -> bool:
    """Torch's normalisation layers, their subclasses, and classes that libraries write anew."""
    if isinstance(module, TrackingNorm | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
        return True
    own = list(module.parameters(recurse=False))
    return (
        bool(own)
        and all(p.dim() == 1 for p in own)
        and any(_NORM_CLASS.search(cls.__name__) for cls in type(module).__mro__)
    )


def batch_norms(net: nn.Module) -> list[BatchNorm]:
    return [module for module in net.modules() if isinstance(module, BatchNorm)]


def has_own_sites(net: nn.Module) -> bool:
    """Whether the user has already made some weights ``PyroSample`` attributes."""
    return any(pyro_samples(module) for module in net.modules())


@contextmanager
def lone_rows_allowed(layers: Sequence[BatchNorm]) -> Iterator[None]:
    """Let BatchNorm use its running statistics where a batch gives it one value a channel."""

    def check(layer: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].numel() == args[0].shape[1]:
            layer.training = False

    with ExitStack() as stack:
        for layer in layers:
            if layer.training:
                stack.callback(setattr, layer, "training", True)
                stack.callback(layer.register_forward_pre_hook(check).remove)
        yield


def remeasure(
    layers: Sequence[TrackingNorm], passes: Iterable[tuple[int, Callable[[], object]]]
) -> None:
    """Make the running statistics the average over ``passes``: numbers of rows, with their runs."""
    before = [(layer.training, layer.momentum) for layer in layers]
    counters = [each for layer in layers if (each := layer.num_batches_tracked) is not None]
    counts, seen = [each.clone() for each in counters], 0
    try:
        for rows, run in passes:
            seen += rows
            for layer in layers:
                layer.training, layer.momentum = True, rows / seen
            run()
    finally:
        for layer, (training, momentum) in zip(layers, before, strict=True):
            layer.training, layer.momentum = training, momentum
        for counter, count in zip(counters, counts, strict=True):
            counter.copy_(count)


def is_trained(net: nn.Module) -> bool:
    """Whether the gains or shifts of some normalisation layer have left their constant start."""
    own = (p for m in net.modules() if is_norm(m) for p in m.parameters(recurse=False))
    return any(not p.is_meta and bool((p != p.flatten()[:1]).any()) for p in own)


def gain_offset(layer: nn.Module, attribute: str) -> float:
    """1 for a normalisation layer that scales by ``1 + weight``, as Gemma's does, and else 0."""
    weight = parameter_table(layer)[attribute]
    if type(layer).__module__.startswith("torch.nn") or weight.dim() != 1:
        return 0.0
    size = len(weight)
    zeros = {name: torch.zeros_like(own) for name, own in layer.named_parameters()}
    zeros |= {name: own.clone() for name, own in layer.named_buffers()}
    for shape in ((2, 2, size), (2, size, 2, 2)):
        x = torch.arange(float(math.prod(shape))).sin().view(shape).to(weight)
        with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            return float(torch.func.functional_call(layer, zeros, x).any())
    return 0.0
