"""Turn a user's data into the arguments of a lifted or hand-written model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._data.batches import Arguments, Arrange
from .._data.tensors import Placement, as_tensors, map_tensors
from ._inputs import network_inputs
from ._lifted import LiftedModel

Model = Callable[..., Any]

_TARGET_KEYS = ("labels", "label", "y", "target", "targets")


def placement_of(model: Model) -> Placement:
    if isinstance(model, LiftedModel):
        return model._placement()
    for parameter in model.parameters() if isinstance(model, nn.Module) else ():
        if parameter.is_floating_point():
            return Placement(parameter.device, parameter.dtype)
    return Placement()


def with_targets(model: Model) -> Arrange:
    """For training and scoring: ``(x, y)`` for a lifted model, the whole tuple for another."""

    def arrange(item: Any) -> Arguments:
        if not isinstance(model, LiftedModel):
            return _hand_written(model, item)
        x, y = _split(item)
        if y is None:
            raise ValueError(
                "The data have no targets. Pass (x, y), or batches that are such pairs or "
                f"mappings with one of the keys {_TARGET_KEYS}."
            )
        y = as_tensors(y)
        if not isinstance(y, Tensor):
            raise TypeError(f"The targets must be numbers in one array, not {y!r:.60}.")
        return network_inputs(model.net, x), y

    return arrange


def without_targets(model: Model, streamed: bool) -> Arrange:
    """For prediction. A loader's batches may hold targets, which are dropped."""

    def arrange(item: Any) -> Arguments:
        if not isinstance(model, LiftedModel):
            return _hand_written(model, item)
        x = _split(item)[0] if streamed or isinstance(item, Mapping) else item
        return (network_inputs(model.net, x),)

    return arrange


def _split(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        key = next((key for key in _TARGET_KEYS if key in item), None)
        inputs = {name: value for name, value in item.items() if name != key}
        if key is None:
            return inputs, None
        return (next(iter(inputs.values())) if len(inputs) == 1 else inputs), item[key]
    if not isinstance(item, tuple | list) or not item:
        return item, None
    if len(item) == 1:
        return item[0], None
    return (item[0] if len(item) == 2 else tuple(item[:-1])), item[-1]


def _hand_written(model: Model, item: Any) -> Arguments:
    if isinstance(item, Mapping):
        try:
            bound = signature_of(model).bind(**item)
            bound.apply_defaults()
            item = bound.args if not bound.kwargs and bound.args else (item,)
        except TypeError:
            item = (item,)
    parts = item if isinstance(item, tuple | list) else (item,)
    return tuple(model_argument(part) for part in parts)


def model_argument(part: Any) -> Any:
    """Arrays become tensors of torch's default type; tensors and lists of sizes stay as given."""
    if isinstance(part, Mapping):
        return {key: model_argument(value) for key, value in part.items()}
    if isinstance(part, Tensor) or not hasattr(part, "__array__") or not hasattr(part, "__len__"):
        return part
    return map_tensors(Placement(None, torch.get_default_dtype()), as_tensors(part))


def signature_of(model: Model) -> inspect.Signature:
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
