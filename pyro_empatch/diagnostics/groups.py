"""Arrays as the installed ArviZ's own object: ``InferenceData`` before 1.0, then ``DataTree``."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..prediction.reopening import NOTE

Exported: TypeAlias = Any
"""Which class this is depends on the version of ArviZ."""
_SAMPLED = ("chain", "draw")
_UNSAMPLED = ("observed_data", "constant_data", "predictions_constant_data")


def is_arviz_1() -> bool:
    return int(version("arviz").partition(".")[0]) >= 1


def safe_name(name: str) -> str:
    """The name without slashes, which netCDF reads as a path, and apart from ArviZ's own."""
    return f"{name}_" if name in _SAMPLED else name.replace("/", ".")


def to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).numpy()


def assemble(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, ArrayLike],
    counted: Mapping[str, np.ndarray],
    num_chains: int,
    note: str,
) -> Exported:
    """The groups as the installed ArviZ's own object.

    Arrays of sampled groups have their draws first. The posterior's come chain by chain.
    The log-likelihood keeps only the terms that are ``counted``, under their rows' labels.
    The posterior carries the ``note`` by which it can be a fit again.
    """
    import xarray

    attrs = {"inference_library": "pyro-empatch"}
    datasets: dict[str, Exported] = {}
    for group, arrays in groups.items():
        if not arrays:
            continue
        taken = {safe_name(name) for name in arrays}
        if len(taken) < len(arrays):
            raise ValueError(f"Two of the names {list(arrays)[:8]} are one to netCDF. Rename one.")
        lead = () if group in _UNSAMPLED else _SAMPLED
        variables, labels = {}, dict[str, np.ndarray]()
        for name, array in arrays.items():
            one = group.startswith("prior") or array.shape[:1] < (num_chains,)
            array = (
                np.stack(np.split(array, 1 if one else num_chains))
                if lead
                else np.atleast_1d(array)
            )
            labels |= {dim: np.arange(size) for dim, size in zip(lead, array.shape, strict=False)}
            seen = counted[name] if group == "log_likelihood" else np.array(True)
            given, names = [*dims.get(name, ()), *[None] * array.ndim], list(lead)
            if seen.ndim > 1 and (not seen.all() or len(seen) == 1):
                array, given, seen = array.reshape(*array.shape[:2], -1), [None], seen.ravel()
            for axis, (dim, size) in enumerate(zip(given, array.shape[len(lead) :], strict=False)):
                dim = dim or f"{name}_dim_{axis}"
                ticks = _labels(dim, size, coords, group)
                if not seen.all():
                    array, ticks = array[..., seen], ticks[seen]
                for candidate in map(safe_name, (dim, f"{dim}_dim", f"{name}_dim_{axis}")):
                    free = candidate not in taken and candidate not in names
                    if free and np.array_equal(labels.setdefault(candidate, ticks), ticks):
                        break
                names.append(candidate)
            variables[safe_name(name)] = (names, array)
        datasets[group] = xarray.Dataset(
            variables, labels, attrs | ({NOTE: note} if group == "posterior" else {})
        )
    if is_arviz_1():
        return xarray.DataTree.from_dict(datasets)
    import arviz

    return arviz.InferenceData(**datasets)


def _labels(dim: str, size: int, coords: Mapping[str, ArrayLike], group: str) -> np.ndarray:
    given = coords.get(dim, coords.get(safe_name(dim)))
    labels = np.arange(size) if given is None else np.asarray(given)
    if labels.dtype == object and any(isinstance(label, tuple) for label in labels):
        raise TypeError(
            f"coords[{dim!r}] has labels of several parts, which netCDF cannot hold. Join those "
            "of a MultiIndex, as in index.map(str)."
        )
    if len(labels) == size:
        return labels
    if group.startswith("predictions"):  # New inputs need not be as many as the observed ones.
        return np.arange(size)
    raise ValueError(
        f"coords[{dim!r}] has {len(labels)} labels, but the dimension has size {size}."
    )
