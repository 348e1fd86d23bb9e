"""The form in which a hand-written model takes its arguments."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import nn
from torch.distributions import transform_to

from .._core.batches import Arguments, select_rows
from .._core.processes import GLOBAL_STATE, randomness_kept
from .._core.tensors import (
    Data,
    Keywords,
    Placement,
    as_tensors,
    is_array,
    lengths_in,
    map_tensors,
    tensors_in,
)
from ..network.layers import module_mode
from ..network.lifted import LiftedModel

Model = Callable[..., object]
_TRIED_ROWS = 1000
"""A model is tried on so many rows first, and on all only if it insists on their number."""


def signature_of(model: Model) -> inspect.Signature:
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model)


def accepts(model: Model, /, *args: object, **kwargs: object) -> bool:
    try:
        signature_of(model).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def with_missing_arguments(model: Model, args: Arguments) -> Arguments:
    """Add ``None`` for the targets, if the model has no default for them."""
    return args if type(model) is LiftedModel or accepts(model, *args) else (*args, None)


def as_the_model_takes(
    model: Model, args: Arguments, kwargs: Keywords
) -> tuple[Arguments, dict[str, Data]]:
    """The arguments in the first of three forms on which the model runs.

    Those are: frames as they are and arrays as tensors; all as tensors; and all as they are.
    Tensors have torch's default type. Whatever is neither a frame nor an array stays as it is.
    """
    given = args, dict(kwargs)
    if not any(map(is_array, (*args, *kwargs.values(), *tensors_in(given, arrays=True)))):
        return given
    forms = []
    for frames in (False, True):
        with suppress(TypeError):
            forms.append((tuple(_converted(a, frames) for a in args), _converted(kwargs, frames)))
    rows = max(lengths_in(given), default=0)
    for count in dict.fromkeys([min(rows, _TRIED_ROWS), rows]):
        for form in (*forms, given):
            if _runs(model, *(form if count == rows else _shortened(form, rows, count))):
                return form
    return tuple(_converted(part, True) for part in args), _converted(kwargs, True)


def _converted(part: Data, frames: bool) -> Data:
    if isinstance(part, Mapping):
        return {key: _converted(value, frames) for key, value in part.items()}
    if not is_array(part) or (hasattr(part, "columns") and not frames):
        return part
    return map_tensors(Placement(None, torch.get_default_dtype()), as_tensors(part))


def _shortened(nest: Data, rows: int, count: int) -> Data:
    """The nest with ``count`` rows in each part that has so many ``rows``."""
    if isinstance(nest, Mapping):
        return {key: _shortened(value, rows, count) for key, value in nest.items()}
    if type(nest) is tuple:
        return tuple(_shortened(part, rows, count) for part in nest)
    return select_rows(nest, torch.arange(count)) if lengths_in(nest) == [rows] else nest


def _runs(model: Model, args: Arguments, kwargs: Keywords) -> bool:
    """Whether the model can be scored, with gradients. This leaves no trace of itself."""
    store = pyro.get_param_store()
    with ExitStack() as stack, suppress(Exception):
        for context in (
            GLOBAL_STATE,
            randomness_kept(None),
            store.scope(store.get_state()),
            module_mode(model, training=False),
            pyro.validation_enabled(False),
            warnings.catch_warnings(action="ignore"),
            torch.enable_grad(),
            poutine.block(),
        ):
            stack.enter_context(context)
        args = args if accepts(model, *args, **kwargs) else (*args, None)
        poutine.trace(_Differentiable()(model)).get_trace(*args, **kwargs).log_prob_sum()
        return True
    return False


class _Differentiable(Messenger):
    """Gives each continuous latent some value that needs a gradient, as inference would."""

    def _pyro_sample(self, msg: Message) -> None:
        with suppress(NotImplementedError, AttributeError):
            distribution: Data = msg["fn"]
            if msg["value"] is None and not distribution.support.is_discrete:
                to_support = transform_to(distribution.support)
                free = torch.zeros(to_support.inverse_shape(distribution.shape()))
                msg["value"] = to_support(free.requires_grad_())
