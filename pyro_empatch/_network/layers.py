"""Recognise kinds of layer by their type."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn

from .._foreign import BatchNorm, TrackingNorm, pyro_samples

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
