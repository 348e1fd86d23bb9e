"""Arrays as the installed ArviZ's own object: ``InferenceData`` before 1.0, then ``DataTree``."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

Exported: TypeAlias = Any
"""Which class this is depends on the version of ArviZ."""
_UNSAMPLED = ("observed_data", "constant_data", "predictions_constant_data")


def is_arviz_1() -> bool:
    return int(version("arviz").partition(".")[0]) >= 1


def safe_name(name: str) -> str:
    """The name without slashes, which netCDF reads as a path."""
    return name.replace("/", ".")


def to_numpy(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).numpy()


def assemble(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, ArrayLike],
    num_chains: int,
) -> Exported:
    """The groups as the installed ArviZ's own object.

    Arrays of sampled groups have their draws first. The posterior's come chain by chain.
    """
    import xarray

    attrs = {"inference_library": "pyro-empatch"}
    datasets: dict[str, Exported] = {}
    for group, arrays in groups.items():
        if not arrays:
            continue
        if len({safe_name(name) for name in arrays}) < len(arrays):
            raise ValueError("Two sites' names differ only by '/' and '.'. Rename one.")
        lead = () if group in _UNSAMPLED else ("chain", "draw")
        variables = {}
        sizes: dict[str, int] = {}
        for name, array in arrays.items():
            chains = (
                1 if group.startswith("prior") or array.shape[:1] < (num_chains,) else num_chains
            )
            array = np.stack(np.split(array, chains)) if lead else np.atleast_1d(array)
            names = [*lead, *_dims_of(name, array.shape[len(lead) :], dims, set(arrays))]
            sizes.update(zip(names, array.shape, strict=True))
            variables[safe_name(name)] = (names, array)
        labels = {d: _labels(d, size, coords, group) for d, size in sizes.items()}
        datasets[group] = xarray.Dataset(variables, labels, attrs)
    if is_arviz_1():
        return xarray.DataTree.from_dict(datasets)
    import arviz

    return arviz.InferenceData(**datasets)


def _dims_of(
    name: str,
    shape: tuple[int, ...],
    dims: Mapping[str, Sequence[str | None]],
    variables: set[str],
) -> list[str]:
    given = [*dims.get(name, ()), *[None] * len(shape)]
    return [
        safe_name(f"{name}_dim_{i}" if dim is None or dim in variables else dim)
        for i, dim in enumerate(given[: len(shape)])
    ]


def _labels(dim: str, size: int, coords: Mapping[str, ArrayLike], group: str) -> np.ndarray:
    if dim not in coords:
        return np.arange(size)
    labels = np.asarray(coords[dim])
    if len(labels) == size:
        return labels
    if group.startswith("predictions"):  # New inputs need not be as many as the observed ones.
        return np.arange(size)
    raise ValueError(
        f"coords[{dim!r}] has {len(labels)} labels, but the dimension has size {size}."
    )
