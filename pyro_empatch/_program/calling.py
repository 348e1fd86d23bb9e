"""Turn a user's data into the arguments of a lifted or hand-written model."""

from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .._core.batches import Arguments, Arrange
from .._core.foreign import without_handlers
from .._core.frames import Columns
from .._core.targets import Weighted
from .._core.tensors import (
    Data,
    Placement,
    check_finite,
    is_graph,
    tensors_in,
)
from ..network.lifted import LiftedModel, read_pair
from .arguments import Model, as_the_model_takes, signature_of

_TARGET_KEYS = ("labels", "label", "y", "target", "targets")
_WEIGHTS = "sample_weight"


def placement_of(model: Model) -> Placement:
    owner = model.net if isinstance(model, LiftedModel) else model
    parameters = owner.parameters() if isinstance(owner, nn.Module) else ()
    for parameter in parameters:
        if parameter.is_floating_point():
            return Placement(parameter.device, parameter.dtype)
    return Placement(None, None if owner is model else torch.get_default_dtype())


def placed(model: Model, args: Arguments) -> Arguments:
    """The arguments on the model's device and in its type. Targets keep their precision."""
    place = placement_of(model)
    if isinstance(model, LiftedModel):
        return place(args[0]), model.likelihood.placed(args[1], place)
    return place(args)


def lifted_in(model: Model) -> LiftedModel | None:
    """The lifted model that ``model`` is, or wraps in Pyro's handlers."""
    inner = without_handlers(model)
    return inner if isinstance(inner, LiftedModel) else None


def with_targets(
    model: Model, columns: Columns | None = None, *, learn: bool = False, optional: bool = False
) -> Arrange:
    """For training and scoring: ``(x, y)`` for a lifted model, the whole tuple for another.

    If the targets are ``optional`` and absent, it is ``(x,)``.
    """

    def arrange(item: Data) -> Arguments:
        if learn and columns is not None:
            columns.learn(item)
        if not isinstance(model, LiftedModel):
            return _hand_written(model, item, columns or Columns())
        x, y = split_batch(item)
        if y is None and optional:
            return without_targets(model, streamed=False)(x)
        if y is None:
            raise ValueError(
                "The data have no targets. Pass (x, y), or batches that are such pairs or "
                f"mappings with one of the keys {_TARGET_KEYS}."
            )
        x, y = read_pair(model, x, y, check=True, labels=is_labelled(item))
        if next(tensors_in(y), None) is None:
            raise TypeError(f"The targets must be numbers in one array, not {y!r:.60}.")
        return x, y

    return arrange


def without_targets(model: Model, streamed: bool, columns: Columns | None = None) -> Arrange:
    """The arrangement for prediction. Only a decoder is shown any targets in a loader's batches."""

    def arrange(item: Data) -> Arguments:
        if not isinstance(model, LiftedModel):
            return _hand_written(model, item, columns or Columns())
        x, y = split_batch(item) if streamed or isinstance(item, Mapping) else (item, None)
        x = read_pair(model, x, y if hasattr(model.net, "can_generate") else None, check=False)[0]
        check_finite(x)
        return (x,)

    return arrange


def is_labelled(item: Data) -> bool:
    return isinstance(item, Mapping) and "labels" in item


def split_batch(item: Data) -> tuple[Data, Data]:
    """The inputs, and the targets if there are any."""
    if isinstance(item, Mapping):
        key = next((key for key in _TARGET_KEYS if key in item), None)
        inputs = {name: value for name, value in item.items() if name not in (key, _WEIGHTS)}
        if key is None:
            return inputs, None
        y = Weighted(item[key], item[_WEIGHTS]) if _WEIGHTS in item else item[key]
        return (next(iter(inputs.values())) if len(inputs) == 1 else inputs), y
    if is_graph(item):
        return item, getattr(item, "y", None)
    if not isinstance(item, tuple | list) or not item or isinstance(item, PackedSequence):
        return item, None
    if len(item) == 1:
        return item[0], None
    return (item[0] if len(item) == 2 else tuple(item[:-1])), item[-1]


def _hand_written(model: Model, item: Data, columns: Columns) -> Arguments:
    """Only a model that takes frames as they are may get one without some column, as its target."""
    item = Columns().align(item)
    try:
        item = columns.align(item)
    except ValueError:
        args = _positional(model, item)
        if not any(hasattr(part, "columns") for part in tensors_in(args, arrays=True)):
            raise
        return args
    return _positional(model, item)


def _positional(model: Model, item: Data) -> Arguments:
    if isinstance(item, Mapping):
        try:
            bound = signature_of(model).bind(**item)
            bound.apply_defaults()
            item = bound.args if not bound.kwargs and bound.args else (item,)
        except TypeError:
            item = (item,)
    parts = item if isinstance(item, tuple | list) else (item,)
    if isinstance(item, Weighted) or any(isinstance(part, Weighted) for part in parts):
        raise TypeError(
            "Weighted targets are for a model made by lift. Give a hand-written model its weights "
            "as an argument, and apply them with poutine.scale."
        )
    return as_the_model_takes(model, tuple(parts), {})[0]
