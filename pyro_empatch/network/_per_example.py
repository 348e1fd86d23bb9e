"""Give each example of a batch its own component, inside the user's unchanged network.

A patched weight enters the network as a ``PerExample`` tensor. Torch hands every operation on it
to ``__torch_function__``, where normalisation, linear and convolution layers are computed with
each row's component. Any other operation sees the one draw that the whole batch shares.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._data.tensors import map_tensors, tensors_in
from .._family.coupling import Slots, stratified
from .._family.mixture import Mixture
from ._batch_norm import PerExampleBatchNorm

ATTACHMENT = "_empatch_rows"
"""The attribute under which a guide hangs a step's ``RowDraws`` on the values it samples."""


class RowDraws:
    """One step's components for every row, drawn when a layer first asks for them."""

    def __init__(self, mixture: Mixture, slots: Mapping[str, Slots]) -> None:
        self.mixture, self.slots = mixture, slots
        self.means: dict[str, Tensor] = {}
        self.noise: dict[str, Tensor | None] = {}
        self.num_rows = 0
        self._index: dict[int, Tensor] = {}
        self._by_row: dict[int, bool] = {}

    def index(self, name: str) -> Tensor:
        """The component of each row and slot, [N, slots]."""
        slots, device = self.slots[name], self.means[name].device
        if slots.start not in self._index:
            if slots.count == 1:  # Every such draw at once, since a deep network has hundreds.
                starts = sorted({each.start for each in self.slots.values() if each.count == 1})
                picked = self.mixture.pick(stratified(self.num_rows, len(starts), device))
                self._index.update(zip(starts, picked.split(1, 1), strict=True))
            else:
                uniform = torch.rand(self.num_rows, slots.count, device=device, dtype=torch.float32)
                self._index[slots.start] = self.mixture.pick(uniform)
        return self._index[slots.start]

    def shared_index(self) -> Tensor | None:
        """Under joint coupling, each row's component; None if no layer drew by row."""
        return self._index[0][:, 0] if self._index else None

    def table(self, name: str) -> Tensor:
        """Every component with the step's noise, [K, ...]."""
        noise = self.noise[name]
        means = self.means[name]
        return means if noise is None else means.add(noise, alpha=self.mixture.sigma)

    def rows(self, name: str) -> Tensor:
        """Each row's value of a small site, [N, ...]."""
        index, means = self.index(name), self.means[name]
        if index.shape[1] == 1:
            rows = means.index_select(0, index[:, 0])
        else:
            index = index.view(-1, *self.slots[name].shape)
            rows = means.gather(0, index.expand(-1, *means.shape[1:]))
        noise = self.noise[name]
        return rows if noise is None else rows.add_(noise, alpha=self.mixture.sigma)

    def record(self, name: str, by_row: bool) -> None:
        """Weights that share a draw must all be used by row, or none of them."""
        if self._by_row.setdefault(self.slots[name].start, by_row) != by_row:
            raise ValueError(
                f"The site {name!r} shares its component with other weights, but not all their "
                "layers can take one for each example. That needs a normalisation, linear or "
                "convolution layer with the batch first. Pass per_example=False to the guide."
            )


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
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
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


def _is_batch(x: Any, num_rows: int, weight_dim: int = 1) -> bool:
    plain = isinstance(x, Tensor) and not isinstance(x, PerExample)
    return plain and x.dim() > weight_dim and len(x) == num_rows


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, last: bool) -> Tensor:
    """x · weight + bias by row, along the last dimensions or along the channels."""

    def aligned(parameter: Tensor) -> Tensor:
        rows = _rows(parameter).to(x.dtype)
        ones = (1,) * (x.dim() - rows.dim())
        return rows.view(rows.shape[:1] + ones + rows.shape[1:] if last else rows.shape + ones)

    if weight is not None:
        x = x * aligned(weight)
    return x if bias is None else x + aligned(bias)


def _batch_norm(
    num_rows: int,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if not _is_batch(input, num_rows):
        return None
    statistics = (running_mean, running_var)
    # The fused form pays off on images. A compiler or a tracer is better given the plain one.
    plain = torch.compiler.is_compiling() or torch.jit.is_tracing() or input.shape[2:].numel() < 8
    if training and weight is not None and bias is not None and not plain:
        gain, shift = (
            r if r.shape[0] > 1 else r.expand(num_rows, -1) for r in map(_rows, (weight, bias))
        )
        return PerExampleBatchNorm.apply(input, gain, shift, *statistics, momentum, eps)
    normalised = functional.batch_norm(input, *statistics, None, None, training, momentum, eps)
    return _affine(normalised, weight, bias, last=False)


def _instance_norm(
    num_rows: int,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor | None:
    if not _is_batch(input, num_rows):
        return None
    x = functional.instance_norm(input, running_mean, running_var, None, None, *args, **kwargs)
    return _affine(x, weight, bias, last=False)


def _group_norm(
    num_rows: int,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not _is_batch(input, num_rows):
        return None
    return _affine(functional.group_norm(input, num_groups, eps=eps), weight, bias, last=False)


def _layer_norm(
    num_rows: int,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if not _is_batch(input, num_rows, len(normalized_shape)):
        return None
    return _affine(functional.layer_norm(input, normalized_shape, eps=eps), weight, bias, last=True)


def _rms_norm(
    num_rows: int,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor | None:
    if not _is_batch(input, num_rows, len(normalized_shape)):
        return None
    return _affine(functional.rms_norm(input, normalized_shape, eps=eps), weight, None, last=True)


def _dense(layer: Callable[..., Tensor], *, last: bool) -> Callable[..., Tensor | None]:
    """Compute every component's outputs in one call, and keep each row's own."""

    def rule(
        num_rows: int, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any
    ) -> Tensor | None:
        if not _is_batch(input, num_rows) or (args and args[-1] != 1):  # A grouped convolution.
            return None
        if not isinstance(weight, PerExample):
            return _affine(layer(input, weight, None, *args), None, bias, last=last)
        draws = weight.draws
        if any(size > 1 for size in draws.slots[weight.site].shape[1:]):
            return None  # Element coupling would need a copy of the weights for each row.
        table, index = draws.table(weight.site), draws.index(weight.site)
        axis = input.dim() - 1 if last else 1
        every = layer(input, table.flatten(0, 1), None, *args).unflatten(axis, table.shape[:2])
        shape = [num_rows] + [1] * (every.dim() - 1)
        shape[axis + 1] = index.shape[1]
        index = index.view(shape).expand_as(every.narrow(axis, 0, 1))
        return _affine(every.gather(axis, index).squeeze(axis), None, bias, last=last)

    return rule


def _elementwise(*, multiply: bool) -> Callable[..., Tensor | None]:
    def rule(num_rows: int, first: Any, second: Any, **options: Any) -> Tensor | None:
        x, weight = (second, first) if isinstance(first, PerExample) else (first, second)
        if options or not _is_batch(x, num_rows, _shared(weight).dim()):
            return None
        return _affine(x, *((weight, None) if multiply else (None, weight)), last=True)

    return rule


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.linear: _dense(functional.linear, last=True),
    **{
        conv: _dense(conv, last=False)
        for conv in (functional.conv1d, functional.conv2d, functional.conv3d)
    },
    **dict.fromkeys((torch.mul, Tensor.mul, Tensor.__mul__), _elementwise(multiply=True)),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.__add__), _elementwise(multiply=False)),
}
