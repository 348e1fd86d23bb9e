"""Users' arrays, frames and nests of them as tensors: converting, checking and hashing them."""

import copy
import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeAlias, TypeVar, get_args

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .foreign import is_traced

Data: TypeAlias = Any
"""What a user hands over, before it is read: tensors, arrays, frames, loaders or nests of them."""
Nest: TypeAlias = Tensor | Sequence["Nest"] | Mapping[str, "Nest"] | None
"""Data that have been read: a network's inputs, output or targets. A graph passes for a mapping."""
Json: TypeAlias = Any
"""What ``json.loads`` returns."""
Keywords: TypeAlias = Mapping[str, object]
"""The keyword arguments of a model."""
P = ParamSpec("P")
N = TypeVar("N")
R = TypeVar("R")
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
"""Torch can hardly compute with these."""


def require_memory(size: float, what: str, fix: str, device: torch.device | None = None) -> None:
    """Raise ``MemoryError`` if ``size`` bytes exceed the memory that is free on the device."""
    if size < 2**26:
        return
    if device is not None and device.type == "cuda":
        capacity = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    else:
        capacity = psutil.virtual_memory().available
    if size > capacity:
        raise MemoryError(
            f"{what} would need {size / 2**30:,.1f} GiB, and there are "
            f"{capacity / 2**30:,.1f} GiB of memory free. {fix}"
        )


def map_tensors(function: Callable[[Tensor], Tensor], nest: N) -> N:
    """Apply ``function`` to each tensor in a nest of tuples, lists, mappings and graphs."""
    return _mapped(function, nest)


def _mapped(function: Callable[[Tensor], Tensor], nest: Data) -> Data:
    if isinstance(nest, Tensor):
        return function(nest)
    if isinstance(nest, PackedSequence):  # Its other tensors are bookkeeping.
        data = function(nest.data)
        order = (None if indices is None else indices.to(data.device) for indices in nest[2:])
        return PackedSequence(data, nest.batch_sizes, *order)
    if isinstance(nest, (tuple, list)):
        items = [_mapped(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if isinstance(nest, Mapping):
        return {key: _mapped(function, value) for key, value in nest.items()}
    return copy.copy(nest).apply(function) if is_graph(nest) else nest


def is_graph(item: object) -> bool:
    """Whether this is a ``Data`` or ``Batch`` of PyTorch Geometric."""
    return hasattr(type(item), "node_stores")


def is_opaque(nest: object) -> bool:
    """Whether ``nest`` holds a batch that cannot be cut into rows."""
    if isinstance(nest, PackedSequence) or is_graph(nest):
        return True
    items = nest.values() if isinstance(nest, Mapping) else nest if type(nest) is tuple else ()
    return any(map(is_opaque, items))


def is_array(item: object) -> bool:
    """Whether this is an array, a frame or a sparse matrix, which could be made a tensor."""
    has_values = hasattr(item, "toarray") or (
        hasattr(item, "__array__") and isinstance(item, Sized)
    )
    return has_values and not isinstance(item, Tensor | str)


def tensors_in(nest: Data, *, arrays: bool = False) -> Iterator[Tensor]:
    """Its tensors, and with ``arrays`` also those that a hand-written model takes as they are."""
    if isinstance(nest, Tensor) or (arrays and is_array(nest) and hasattr(nest, "ndim")):
        yield nest
    elif isinstance(nest, (tuple, list)):
        for item in nest:
            yield from tensors_in(item, arrays=arrays)
    elif isinstance(nest, Mapping):
        yield from tensors_in(tuple(nest.values()), arrays=arrays)
    elif is_graph(nest):
        yield from tensors_in([value for key, value in nest.to_dict().items() if key != "y"])


def as_tensors(nest: Data) -> Data:
    """Replace NumPy arrays, pandas objects and lists of numbers by tensors."""
    if isinstance(nest := from_arrow(nest), Tensor):
        return nest.long() if nest.dtype in _UNSIGNED else nest
    if hasattr(nest, "toarray"):  # SciPy's sparse matrices.
        require_memory(8 * math.prod(nest.shape), "The dense matrix", "Pass it in batches.")
        return _from_array(nest.toarray())
    if isinstance(nest, np.ma.MaskedArray):
        masked = np.ma.is_masked(nest)
        return _from_array(np.ma.filled(nest.astype(float), np.nan) if masked else nest.data)
    if isinstance(nest, Mapping):
        return {key: as_tensors(value) for key, value in nest.items()}
    if hasattr(nest, "to_numpy") or isinstance(nest, np.ndarray) or _is_number_list(nest):
        return _from_array(nest)
    if type(nest) in (tuple, list):
        return type(nest)(as_tensors(item) for item in nest)
    if hasattr(nest, "_fields") and not isinstance(nest, PackedSequence):
        return type(nest)(*map(as_tensors, nest))
    return nest


def _is_number_list(item: object) -> bool:
    while isinstance(item, list) and item:
        item = item[0]
        if isinstance(item, int | float | np.number):
            return True
    return False


def _from_array(source: Data) -> Tensor:
    dtypes = getattr(source, "dtypes", {})  # A series has a single one.
    by_column = dict(dtypes.items()) if hasattr(dtypes, "items") else {}
    by_column |= {getattr(source, "name", None): dtypes} if hasattr(dtypes, "kind") else {}
    for column, kind in by_column.items():
        if kind.kind in "mM" or str(kind).startswith("period"):
            raise TypeError(
                f"The column {column!r} holds dates or times. Encode it as numbers first, for "
                "example as the days since its earliest date."
            )
    array = np.asarray(source)
    if array.dtype.kind not in "biufc":
        try:
            if hasattr(source, "to_numpy"):
                array = source.to_numpy(dtype=np.float64, na_value=np.nan)
            elif array.dtype.kind == "O":
                array = array.astype(np.float64)
            if array.dtype.kind != "f" or np.asarray(source).dtype.kind in "mM":
                raise TypeError(f"its dtype is {np.asarray(source).dtype}")
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"The data are not all numbers ({error}). Encode text, categories and dates as "
                "numbers first, for example with pandas.factorize or pandas.get_dummies."
            ) from None
    native = array.dtype.newbyteorder("=")
    return as_tensors(torch.from_numpy(np.require(array, dtype=native, requirements=["C", "W"])))


@dataclass(frozen=True)
class Placement:
    """The device and floating-point type in which a model computes. ``None`` keeps the data's."""

    device: torch.device | None = None
    dtype: torch.dtype | None = None

    def __call__(self, nest: N) -> N:
        return map_tensors(self._move, nest)

    @property
    def precise(self) -> "Placement":
        """The same in at least single precision, below which small steps are lost."""
        coarse = self.dtype in (torch.bfloat16, torch.float16)
        return Placement(self.device, torch.float32) if coarse else self

    def holds(self, tensor: Tensor) -> bool:
        return self.device is None or (tensor.device, tensor.dtype) == (self.device, self.dtype)

    def adopt(self, module: torch.nn.Module, witness: Tensor) -> None:
        """Move ``module`` here, unless its tensor ``witness`` shows that it is."""
        if not self.holds(witness):
            with torch.inference_mode(False):
                module.to(device=self.device, dtype=self.dtype)

    def _move(self, tensor: Tensor) -> Tensor:
        dtype = self.dtype if tensor.is_floating_point() else None
        if tensor.is_complex() and self.dtype is not None:
            dtype = torch.promote_types(self.dtype, torch.complex64)
        if tensor.device == self.device and dtype in (None, tensor.dtype):
            return tensor
        return tensor.to(device=self.device, dtype=dtype)


def first_rows_of(nest: N, count: int) -> N:
    """The first rows of each tensor that has any."""
    return map_tensors(lambda tensor: tensor[:count] if tensor.dim() else tensor, nest)


def lengths_in(nest: object) -> list[int]:
    return [tensor.shape[0] for tensor in tensors_in(nest, arrays=True) if tensor.ndim]


def count_rows(nest: object) -> int:
    """The shared, non-zero length of the tensors in ``nest``."""
    lengths = lengths_in(nest)
    if len(set(lengths)) > 1:
        raise ValueError(
            f"The parts of the data have different lengths: {lengths}. "
            "Give inputs and targets the same number of rows, with the batch first. Pass inputs "
            "that have no such dimension, as sets do, in a list of batches."
        )
    if not lengths or not lengths[0]:
        raise ValueError("The data are empty. Pass tensors or arrays with at least one row.")
    return lengths[0]


def check_finite(nest: object, *, missing: bool = False) -> None:
    """Raise if ``nest`` holds an infinity, or a NaN unless it may be ``missing``."""
    for tensor in tensors_in(nest):
        # The sum is a cheap first test that allocates nothing; it can also overflow.
        if tensor.is_floating_point() and not tensor.sum().isfinite():
            tensor = torch.atleast_1d(tensor)
            bad = (tensor.isinf() if missing else ~tensor.isfinite()).nonzero()
            if len(bad):
                raise ValueError(
                    f"The data hold {len(bad)} NaN or infinite value(s), the first at index "
                    f"{tuple(bad[0].tolist())} of a tensor of shape {tuple(tensor.shape)}. "
                    "Drop or impute them first."
                )


@contextmanager
def naming_nans(nest: object) -> Iterator[None]:
    """If a model rejects a value, and ``nest`` holds a NaN, say where that is."""
    try:
        yield
    except ValueError:
        check_finite(nest)
        raise


def is_count(value: object) -> bool:
    """Whether ``value`` is a whole number, at least 1."""
    return isinstance(value, int | np.integer) and bool(value >= 1)


def check_option(name: str, value: object, literal: object) -> None:
    if value not in get_args(literal):
        raise ValueError(f"{name} must be one of {get_args(literal)}, not {value!r}.")


def checksum(tensors: Mapping[str, Tensor], header: str = "") -> str:
    """SHA-256 of the header, then each tensor's name, type, shape and bytes, in name order."""
    total = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        total.update(f"{name}|{tensor.dtype}|{tuple(tensor.shape)}".encode())
        flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
        total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()


def digest(nest: Data) -> str:
    """A short hash, the same for the same numbers whatever their type or container."""
    total = hashlib.sha256()
    try:
        nest = as_tensors(nest)
    except TypeError:  # A hand-written model may take frames with text.
        total.update(repr([np.asarray(a).tolist() for a in tensors_in(nest, arrays=True)]).encode())
    for tensor in tensors_in(nest):
        dense = tensor.detach().to_dense()
        for part in (
            (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1).split(2**22)
        ):
            total.update(part.to("cpu", torch.float32).contiguous().numpy().data)
    return total.hexdigest()[:16]


def is_readable(tensor: Tensor) -> bool:
    """Whether to look at a tensor's values: not in a tracer, nor in an accelerator's step."""
    return not is_traced() and (tensor.is_cpu or not torch.is_grad_enabled())


def json_tensor(content: object) -> Tensor:
    """``content`` as the bytes of its JSON, which a ``state_dict`` of tensors can hold."""
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def json_of(tensor: Tensor) -> Json:
    return json.loads(tensor.to("cpu", torch.uint8).numpy().tobytes())


def on_cpu(function: Callable[P, R]) -> Callable[P, R]:
    """``function``, making its tensors on the CPU whatever torch's default device is."""

    @functools.wraps(function)
    def pinned(*args: P.args, **kwargs: P.kwargs) -> R:
        with default_device(torch.device("cpu")):
            return function(*args, **kwargs)

    return pinned


def default_device(device: torch.device) -> AbstractContextManager[object]:
    """Make ``device`` the default. That slows every operation, so it is done only if need be."""
    return nullcontext() if torch.get_default_device() == device else device


def from_arrow(item: Data) -> Data:
    """One of Arrow's tables or arrays as pandas's, and anything else as it is."""
    is_arrow = type(item).__module__.startswith("pyarrow") and hasattr(item, "to_pandas")
    return item.to_pandas(date_as_object=False) if is_arrow else item
