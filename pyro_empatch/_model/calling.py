"""Turn a user's data into the arguments of a lifted or hand-written model."""

import inspect
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from .._data import Arguments, Arrange, Data, Placement, as_tensors, map_tensors
from .._foreign import without_handlers
from .._network import network_inputs
from .lifted import LiftedModel

Model = Callable[..., object]

_TARGET_KEYS = ("labels", "label", "y", "target", "targets")


def placement_of(model: Model) -> Placement:
    owner = model.net if isinstance(model, LiftedModel) else model
    for parameter in owner.parameters() if isinstance(owner, nn.Module) else ():
        if parameter.is_floating_point():
            return Placement(parameter.device, parameter.dtype)
    return Placement(None, None if owner is model else torch.get_default_dtype())


def lifted_in(model: Model) -> LiftedModel | None:
    """The lifted model that ``model`` is, or wraps in Pyro's handlers."""
    inner = without_handlers(model)
    return inner if isinstance(inner, LiftedModel) else None


def with_targets(model: Model) -> Arrange:
    """For training and scoring: ``(x, y)`` for a lifted model, the whole tuple for another."""

    def arrange(item: Data) -> Arguments:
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

    def arrange(item: Data) -> Arguments:
        if not isinstance(model, LiftedModel):
            return _hand_written(model, item)
        x = _split(item)[0] if streamed or isinstance(item, Mapping) else item
        return (network_inputs(model.net, x),)

    return arrange


def _split(item: Data) -> tuple[Data, Data]:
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


def _hand_written(model: Model, item: Data) -> Arguments:
    if isinstance(item, Mapping):
        try:
            bound = signature_of(model).bind(**item)
            bound.apply_defaults()
            item = bound.args if not bound.kwargs and bound.args else (item,)
        except TypeError:
            item = (item,)
    parts = item if isinstance(item, tuple | list) else (item,)
    return tuple(model_argument(part) for part in parts)


def model_argument(part: Data) -> Data:
    """Arrays become tensors of torch's default type; tensors and lists of sizes stay as given."""
    if isinstance(part, Mapping):
        return {key: model_argument(value) for key, value in part.items()}
    if isinstance(part, Tensor) or not hasattr(part, "__array__") or not hasattr(part, "__len__"):
        return part
    return map_tensors(Placement(None, torch.get_default_dtype()), as_tensors(part))


def signature_of(model: Model) -> inspect.Signature:
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model)


def accepts(model: Model, /, *args: Data, **kwargs: Data) -> bool:
    try:
        signature_of(model).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def with_missing_arguments(model: Model, args: Arguments) -> Arguments:
    """Add ``None`` for the targets, if the model has no default for them."""
    return args if type(model) is LiftedModel or accepts(model, *args) else (*args, None)
