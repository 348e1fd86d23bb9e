"""Simplify a recorded graph of ATen operations, whose shapes are fixed.

A small model's gradient costs about a microsecond an operation, whatever its size. Most of those
only reshape, or repeat what is known, and a general compiler needs many seconds to see that.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate, map_arg

aten = torch.ops.aten
_SHAPED_LIKE = {aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like}
_SHAPED_LIKE |= {aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty}
_NEUTRAL = {aten.add: 0, aten.sub: 0, aten.mul: 1, aten.div: 1, aten.pow: 1}
_COMMUTING = {aten.add, aten.mul}

Argument: TypeAlias = Any
"""What FX leaves untyped: a node, a plain value or a nest of those."""
Operation: TypeAlias = Any
"""One of ATen's overloads or their families, whose attributes torch makes at run time."""
Keywords = dict[str, Argument]


def simplified(recorded: fx.GraphModule, example: Tensor) -> fx.GraphModule:
    """The same function of one tensor like ``example``.

    :raises NotImplementedError: if it changes in place a tensor that another shares memory with.
    """
    builder, new = _Builder(), dict[fx.Node, Argument]()
    for node in recorded.graph.nodes:
        args, kwargs = map_arg(node.args, new.__getitem__), map_arg(node.kwargs, new.__getitem__)
        if node.op == "placeholder":
            new[node] = builder.noted(builder.graph.placeholder("x"), example)
        elif node.op == "get_attr":
            new[node] = builder.constant(getattr(recorded, node.target))
        elif node.op == "output":
            builder.graph.output(args[0])
        else:
            new[node] = builder.call(_out_of_place(node), tuple(args), dict(kwargs))
    builder.graph.eliminate_dead_code()
    return fx.GraphModule(builder.constants, builder.graph)


def _out_of_place(node: fx.Node) -> Operation:
    """The node's operation; or if that changes a tensor, its twin that makes a new one."""
    operation: Operation = node.target
    name, _, overload = operation.__name__.partition(".")
    if not name.endswith("_"):
        return operation
    changed = node.all_input_nodes[0]
    is_shared = changed.op != "call_function" or changed.target is operator.getitem
    if is_shared or any(getattr(n.target, "is_view", False) for n in (changed, *changed.users)):
        raise NotImplementedError
    if (twin := getattr(getattr(aten, name[:-1], None), overload, None)) is None:
        raise NotImplementedError
    return twin


class _Builder:
    """Adds operations to a ``graph``, each in its cheapest form, by an example's ``values``."""

    def __init__(self) -> None:
        self.graph, self.constants = fx.Graph(), nn.Module()
        self.values: dict[fx.Node, Tensor] = {}
        self.varying: set[fx.Node] = set()
        self.calls: dict[Hashable, Argument] = {}
        self.views: dict[Hashable, fx.Node] = {}

    def noted(self, node: fx.Node, value: Argument) -> fx.Node:
        """A node that varies with the input; or an earlier one that shows the same memory alike."""
        if isinstance(value, Tensor) and value.numel():
            steps = tuple(
                step * (size > 1) for step, size in zip(value.stride(), value.shape, strict=True)
            )
            node = self.views.setdefault((value.data_ptr(), value.dtype, value.shape, steps), node)
        self.values.setdefault(node, value)
        self.varying.add(node)
        return node

    def constant(self, value: object) -> Argument:
        if not isinstance(value, Tensor):
            return map_aggregate(value, self.constant) if isinstance(value, list | tuple) else value
        self.constants.register_buffer(name := f"constant{len(self.values)}", value.detach())
        self.values[node := self.graph.get_attr(name)] = value.detach()
        return node

    def call(self, operation: Operation, args: tuple[Argument, ...], kwargs: Keywords) -> Argument:
        """What stands for this call. An equal one is made only once."""
        if (key := (operation, repr(args), repr(kwargs))) not in self.calls:
            self.calls[key] = self._cheapest(operation, args, kwargs)
        return self.calls[key]

    def _cheapest(
        self, operation: Operation, args: tuple[Argument, ...], kwargs: Keywords
    ) -> Argument:
        value = operation(*map_arg(args, self.values.get), **map_arg(kwargs, self.values.get))
        inputs: list[fx.Node] = []
        map_arg((args, kwargs), inputs.append)
        if _is_pointwise(operation) and (once := self._unrepeated(operation, args, kwargs, value)):
            return once
        if _family(operation) in _SHAPED_LIKE or self.varying.isdisjoint(inputs):
            return self.constant(value)
        if _family(operation) in _NEUTRAL and len(args) == 2 and not kwargs:
            if (same := self._unchanged(_family(operation), args, value)) is not None:
                return same
            if isinstance(args[1], int | float) and operation is not aten.pow.Tensor_Scalar:
                # A number would be converted to the tensor's type in every call.
                number = self.constant(torch.tensor(args[1], dtype=value.dtype))
                operation, args = _family(operation).Tensor, (args[0], number)
        if (gathering := self._along_one_axis(operation, args)) is not None:
            operation, args = gathering
        return self.noted(self.graph.call_function(operation, args, kwargs), value)

    def _unchanged(self, family: Operation, args: Sequence[Argument], value: Tensor) -> Argument:
        """The operand that the other leaves as it is, as in x + 0 and 1 × x."""
        for kept, other in [args, args[::-1]] if family in _COMMUTING else [args]:
            if kept in self.varying and other not in self.varying:
                like, operand = self.values[kept], self.values.get(other, other)
                if like.dtype == value.dtype and torch.as_tensor(operand == _NEUTRAL[family]).all():
                    return self.call(aten.expand.default, (kept, list(value.shape)), {})
        return None

    def _unrepeated(
        self, operation: Operation, args: Sequence[Argument], kwargs: Keywords, value: Tensor
    ) -> Argument:
        """The call on one slice, along an axis on which all its operands only repeat themselves."""
        tensors = {arg: self.values[arg] for arg in args if isinstance(arg, fx.Node)}
        for axis in range(-value.dim(), 0) if isinstance(value, Tensor) else ():
            long = [a for a, t in tensors.items() if t.dim() >= -axis and t.shape[axis] > 1]
            if long and all(tensors[arg].stride(axis) == 0 for arg in long):
                sliced = {arg: self.call(aten.slice.Tensor, (arg, axis, 0, 1), {}) for arg in long}
                once = self.call(
                    operation,
                    map_arg(tuple(args), ({arg: arg for arg in tensors} | sliced).get),
                    kwargs,
                )
                return self.call(aten.expand.default, (once, list(value.shape)), {})
        return None

    def _along_one_axis(
        self, operation: Operation, args: Sequence[Argument]
    ) -> tuple[Operation, tuple[Argument, ...]] | None:
        """``x[:, rows]`` and its gradient, by the kernels that take one vector of indices."""
        adds = operation is aten.index_put.default and args[3:] == (True,)
        if not (adds or operation is aten.index.Tensor):
            return None
        *whole_axes, rows = args[1]
        indices, axis = self.values[rows], len(whole_axes)
        if any(whole_axes) or rows in self.varying or indices.dim() != 1:
            return None
        if indices.dtype != torch.long or (indices < 0).any():
            return None
        if not adds:
            return aten.index_select.default, (args[0], axis, rows)
        shape = self.values[args[0]].index_select(axis, indices).shape
        fits = self.values[args[2]].shape == shape
        return (aten.index_add.default, (args[0], axis, rows, args[2])) if fits else None


def _family(operation: Operation) -> Operation:
    return getattr(operation, "overloadpacket", operation)


def _is_pointwise(operation: Operation) -> bool:
    tags = getattr(operation, "tags", ())
    return (torch.Tag.pointwise in tags and operation is not aten.clone.default) or str(
        operation
    ) == "aten._to_copy.default"
