"""Kinds of layer, their modes, and their running statistics."""

import copy
import math
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._core.foreign import BatchNorm, Convolution, TrackingNorm, parameter_table, pyro_samples
from .._core.tensors import tensors_in

M = TypeVar("M", bound=nn.Module)
_NORM_CLASS = re.compile(r"(Layer|RMS|Rms|Group|Batch|Instance)Norm")


class InputGain(nn.Module):
    """Multiply each of ``num_features`` features by a learned gain that starts at 1.

    Put it first in a network without normalisation layers. It is part of the usual patch, and
    differs between components if the guide has ``gains=None``.
    """

    def __init__(self, num_features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_features))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight

    def extra_repr(self) -> str:
        return str(len(self.weight))


def is_norm(module: nn.Module) -> bool:
    """Torch's normalisation layers, their subclasses, and classes that libraries write anew."""
    if isinstance(module, TrackingNorm | nn.GroupNorm | nn.LayerNorm | nn.RMSNorm):
        return True
    parameters = list(module.parameters(recurse=False))
    return (
        bool(parameters)
        and all(p.dim() == 1 for p in parameters)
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
    tracked = (layer.num_batches_tracked for layer in layers)
    counters = [counter for counter in tracked if counter is not None]
    counts, seen = [counter.clone() for counter in counters], 0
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
    """Whether some weight has a value that no usual initialisation gives it.

    That is a norm's gain or shift that is not constant, or a dense layer's bias that is neither
    constant nor within torch's bound of 1/√fan-in.
    """
    for layer in net.modules():
        vectors: list[Tensor] = list(layer.parameters(recurse=False)) if is_norm(layer) else []
        bound = -1.0
        if isinstance(layer, nn.Linear | Convolution) and not pyro_samples(layer):
            bias, weight = (parameter_table(layer).get(key) for key in ("bias", "weight"))
            if bias is not None and weight is not None and weight.numel():
                vectors, bound = [bias], 1.01 / math.sqrt(weight[0].numel())
        for vector in vectors:
            if vector.is_meta:
                continue
            if (vector != vector.flatten()[:1]).any() and vector.real.abs().max() > bound:
                return True
    return False


@contextmanager
def module_mode(model: object, *, training: bool) -> Iterator[Collection[nn.Module]]:
    """Run ``model`` in one mode, then restore each module's own. Yields the modules switched.

    A hand-written model may reach its networks through a closure, so they are caught as they
    are called.
    """
    before: dict[nn.Module, bool] = {}
    thread = threading.get_ident()

    def switch(root: nn.Module, _: object = None) -> None:
        if root not in before and threading.get_ident() == thread:
            before.update({m: m.training for m in root.modules() if m not in before})
            root.train(training)

    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            switch(model)
        else:
            stack.callback(register_module_forward_pre_hook(switch).remove)
        try:
            yield before.keys()
        finally:
            for module, was_training in before.items():
                module.training = was_training


def copy_of(module: M, shared: Iterable[Tensor] = ()) -> M:
    """A deep copy but for the ``shared`` tensors, which may hold what a layer has computed.

    Torch refuses to copy such a tensor, as ``weight_norm`` keeps one.
    """
    held = tensors_in([list(vars(layer).values()) for layer in module.modules()])
    memo = {id(t): t.detach().clone() for t in held if not t.is_leaf}
    twin = copy.deepcopy(module, memo | {id(tensor): tensor for tensor in shared})
    twin.zero_grad()
    return twin
