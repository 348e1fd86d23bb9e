"""Give each example of a batch its own component, inside the user's unchanged network.

A patched weight enters the network as a ``PerExample`` tensor. Torch hands every operation on it
to ``__torch_function__``, where normalisation, linear and convolution layers are computed with
each row's component. Any other operation sees the one draw that the whole batch shares.
"""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .._data import Data, map_tensors, tensors_in
from .._family import RowDraws
from .._foreign import is_traced
from .batch_norm import PerExampleBatchNorm

Rule = Callable[..., Tensor | None]


class PerExample(Tensor):
    """The batch's shared value of a site, which also knows each row's."""

    site: str
    draws: RowDraws
    shared: Tensor

    @staticmethod
    def wrap(site: str, shared: Tensor, draws: RowDraws) -> "PerExample":
        wrapped = shared.as_subclass(PerExample)
        wrapped.site, wrapped.draws, wrapped.shared = site, draws, shared
        return wrapped

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Data], types: object, args: Data = (), kwargs: Data = None
    ) -> Data:
        kwargs = kwargs or {}
        patched = [t for t in tensors_in((args, kwargs)) if type(t) is PerExample]
        rule = _RULES.get(func)
        result = None if rule is None else rule(patched[0].draws.num_rows, *args, **kwargs)
        by_row = result is not None
        if not by_row:
            args, kwargs = map_tensors(_shared, (args, kwargs))
            result = func(*args, **kwargs)
            if result is patched[0].shared:  # A cast that changed nothing.
                return patched[0]
        if next(tensors_in(result), None) is not None:
            for tensor in patched:
                tensor.draws.record(tensor.site, by_row)
        return result


def _shared(tensor: Tensor) -> Tensor:
    return tensor.shared if isinstance(tensor, PerExample) else tensor


def _rows(weight: Tensor) -> Tensor:
    return weight.draws.rows(weight.site) if isinstance(weight, PerExample) else weight[None]


def is_batch(x: object, num_rows: int, weight_dim: int = 1) -> bool:
    if not isinstance(x, Tensor) or isinstance(x, PerExample):
        return False
    return x.dim() > weight_dim and len(x) == num_rows


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, last: bool) -> Tensor:
    """x · weight + bias by row, along the last dimensions or along the channels."""

    def aligned(parameter: Tensor) -> Tensor:
        rows = _rows(parameter).to(x.dtype)
        ones = (1,) * (x.dim() - rows.dim())
        return rows.view(rows.shape[:1] + ones + rows.shape[1:] if last else rows.shape + ones)

    if weight is not None:
        x = x * aligned(weight)
    return x if bias is None else x + aligned(bias)


def scale_rows(x: Tensor, gains: Tensor, *, last: bool) -> Tensor:
    """Multiply each row's features or channels by its own ``gains`` [N, C]."""
    gains = gains.to(x.dtype)
    if x.dim() == 2:
        return x * gains
    ones = (1,) * (x.dim() - 2)
    return x * gains.view(len(gains), *ones, -1) if last else x * gains.view(*gains.shape, *ones)


def call_layer(layer: Callable[..., Tensor], *args: Data) -> Tensor:
    """Inside another ``__torch_function__``, where a compiler would not dispatch to this one."""
    if any(isinstance(each, PerExample) for each in args):
        return PerExample.__torch_function__(layer, (), args)
    return layer(*args)


def shift_rows(x: Tensor, bias: Tensor, *, last: bool) -> Tensor:
    if isinstance(bias, PerExample):
        bias.draws.record(bias.site, True)
    return _affine(x, None, bias, last=last)


def _norm(function: Callable[..., Tensor], *, last: bool = False) -> Rule:
    """Normalise without the gain and shift, and then apply each row's."""
    names = list(inspect.signature(function).parameters)

    def rule(num_rows: int, *args: Data, **kwargs: Data) -> Tensor | None:
        given = dict(zip(names, args, strict=False)) | kwargs
        x, weight, bias = given["input"], given.pop("weight", None), given.pop("bias", None)
        if not is_batch(x, num_rows, len(given["normalized_shape"]) if last else 1):
            return None
        # BatchNorm's fused form pays off on images. A compiler is better given the plain one.
        fused = given.get("training") and x.shape[2:].numel() >= 2 and not is_traced()
        if fused and weight is not None and bias is not None:
            pair = (
                r if r.shape[0] > 1 else r.expand(num_rows, -1) for r in map(_rows, (weight, bias))
            )
            rest = (given[key] for key in ("running_mean", "running_var", "momentum", "eps"))
            return PerExampleBatchNorm.apply(x, *pair, *rest)
        return _affine(function(**given), weight, bias, last=last)

    return rule


def _dense(layer: Callable[..., Tensor], *, last: bool) -> Rule:
    """Compute every component's outputs in one call, and keep each row's own."""

    def rule(
        num_rows: int, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: object
    ) -> Tensor | None:
        if not is_batch(input, num_rows) or (args and args[-1] != 1):  # A grouped convolution.
            return None
        if not isinstance(weight, PerExample):
            return _affine(layer(input, weight, None, *args), None, bias, last=last)
        draws = weight.draws
        if any(size > 1 for size in draws.slots[weight.site].shape[1:]):
            return None  # Element coupling would need a copy of the weights for each row.
        table, index = draws.table(weight.site).to(weight.shared.dtype), draws.index(weight.site)
        axis = input.dim() - 1 if last else 1
        every = layer(input, table.flatten(0, 1), None, *args).unflatten(axis, table.shape[:2])
        shape = [num_rows] + [1] * (every.dim() - 1)
        shape[axis + 1] = index.shape[1]
        index = index.view(shape).expand_as(every.narrow(axis, 0, 1))
        return _affine(every.gather(axis, index).squeeze(axis), None, bias, last=last)

    return rule


def _elementwise(*, multiply: bool) -> Rule:
    def rule(num_rows: int, first: Data, second: Data, **options: Data) -> Tensor | None:
        x, weight = (second, first) if isinstance(first, PerExample) else (first, second)
        if options or not is_batch(x, num_rows, _shared(weight).dim()):
            return None
        return _affine(x, *((weight, None) if multiply else (None, weight)), last=True)

    return rule


_RULES: dict[Callable[..., object], Rule] = {
    functional.batch_norm: _norm(functional.batch_norm),
    functional.instance_norm: _norm(functional.instance_norm),
    functional.group_norm: _norm(functional.group_norm),
    functional.layer_norm: _norm(functional.layer_norm, last=True),
    functional.rms_norm: _norm(functional.rms_norm, last=True),
    functional.linear: _dense(functional.linear, last=True),
    **{
        conv: _dense(conv, last=False)
        for conv in (functional.conv1d, functional.conv2d, functional.conv3d)
    },
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__), _elementwise(multiply=True)),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), _elementwise(multiply=False)),
}
