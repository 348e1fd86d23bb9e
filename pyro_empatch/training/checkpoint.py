"""Keep a run's state, in memory or in a file, so as to go back to it."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import contextmanager

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from .._core.batches import Batches
from .._core.processes import randomness_kept
from .._core.tensors import Data, as_tensors, digest
from ..network.lifted import LiftedModel
from ..prediction.fit import Fit, Settings
from ..storage.file import Location, located, read, require_writable, write
from ..storage.packing import pack, unpack

_SAMPLED = 32


class Checkpoint:
    """A run's file. Its ``recipe`` holds the settings that a resumed run must repeat.

    ``probe`` names a batch and gives its losses, which tell whether the model is the same one.
    """

    def __init__(
        self,
        path: Location,
        fit: Fit,
        recipe: Settings,
        probe: Callable[[], tuple[str, list[float]]],
    ) -> None:
        require_writable(path)
        self.path, self.fit, self.probe = path, fit, probe
        self.recipe = json.loads(json.dumps(recipe, default=str))

    def write(self, state: Settings, probed: tuple[str, list[float]]) -> None:
        tensors, header = pack(self.fit)
        header["training"] = {
            "recipe": self.recipe,
            "state": _encode(state, tensors),
            "probe": probed,
        }
        write(self.path, tensors, header)

    def resume(self) -> Settings | None:
        """Load the model and guide, and return the rest; None if there is no file yet."""
        if not located(self.path).exists():
            return None
        tensors, header = read(self.path)
        if "training" not in header:
            raise ValueError(
                f"{self.path} was written by save, not by fit, and would be overwritten. "
                "Load it with load, and give checkpoint= another path."
            )
        for key, value in self.recipe.items():
            saved = header["training"]["recipe"].get(key, value)  # Earlier formats kept fewer.
            if saved != value and key.endswith("data"):
                raise ValueError(
                    f"{self.path} is from a run on other {key}. Give each run, such as each fold "
                    "of a cross-validation, its own checkpoint= path."
                )
            if saved != value:
                raise ValueError(
                    f"{self.path} is from a run with {key} = {saved!r}, and this one has "
                    f"{value!r}. Repeat that run's settings, or give checkpoint= another path."
                )
        with _undone_on_error(self.path, self.fit):
            unpack(self.path, self.fit, tensors, header)
            (batch, then), (same, now) = header["training"].get("probe", ("", [])), self.probe()
            if batch == same and not np.allclose(then, now, rtol=2e-4, atol=1e-6, equal_nan=True):
                raise ValueError(
                    f"{self.path} is from a run of another model: its weights had a loss of "
                    f"{then[0]:.6g} there, and have {now[0]:.6g} here. Give checkpoint= another "
                    "path."
                )
        return _decode(header["training"]["state"], tensors)


def settings_of(fit: Fit) -> Settings:
    """What the model and guide were built with, which loading a file would replace."""
    found: Settings = dict.fromkeys(("sigma", "coupling", "per_example", "prior_scale"))
    if fit.components is not None:
        components = fit.components
        found["fixed sigmas"] = components.sigmas
        found |= {
            "sigma": components.mixture.sigma,
            "coupling": components.coupling,
            "density": components.density,
        }
        found |= {
            "per_example": components.per_example,
            "weights": components.mixture.weights.tolist(),
        }
    if isinstance(module := fit.module, LiftedModel):
        found |= {"prior_scale": module.prior_scale, "prior": repr(module.prior.custom)}
        found["labels"] = [
            [head.ignore_index, head.label_smoothing, digest((head.class_weight, head.pos_weight))]
            for head in module.likelihood.heads().values()
        ]
    return found


@contextmanager
def loaded_first(path: Location | None, fit: Fit) -> Iterator[Settings | None]:
    """Load a checkpoint's fit, whose sites may differ from a new one's, to build the run on it.

    It yields that run's recipe. If the new one is then refused, the fit goes back to what it was.
    """
    if path is None or not located(path).is_file() or fit.lifted is None or not fit.components:
        yield None
        return
    saved = read(path)
    with _undone_on_error(path, fit):
        unpack(path, fit, *saved)
        yield saved[1].get("training", {}).get("recipe")


@contextmanager
def _undone_on_error(path: Location, fit: Fit) -> Iterator[None]:
    tensors, header = pack(fit)
    before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    try:
        yield
    except BaseException:
        unpack(path, fit, before, header)
        raise


def _encode(item: Data, tensors: dict[str, Tensor]) -> Data:
    """JSON that keeps Python's types. Tensors move to ``tensors``."""
    if isinstance(item, Tensor):
        name = f"training/{len(tensors)}"
        tensors[name] = item
        return {"tensor": name}
    if isinstance(item, np.ndarray):
        return {"array": [item.tolist(), item.dtype.name]}
    if isinstance(item, dict):
        pairs = [[_encode(key, tensors), _encode(value, tensors)] for key, value in item.items()]
        return {"counter" if isinstance(item, Counter) else "dict": pairs}
    if isinstance(item, tuple | list):
        items = [_encode(each, tensors) for each in item]
        return {"tuple": items} if isinstance(item, tuple) else items
    if isinstance(item, np.generic):
        return item.item()
    if item is None or isinstance(item, bool | int | float | str):
        return item
    raise TypeError(
        f"The optimiser's or scheduler's state holds a {type(item).__name__}, which a checkpoint "
        "could only keep by pickling. Keep that state to tensors, numbers and containers."
    )


def _decode(item: Data, tensors: dict[str, Tensor]) -> Data:
    if isinstance(item, list):
        return [_decode(each, tensors) for each in item]
    if not isinstance(item, dict):
        return item
    ((kind, content),) = item.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return np.array(*content)
    if kind == "tuple":
        return tuple(_decode(content, tensors))
    mapping = dict(_decode(content, tensors))
    return Counter(mapping) if kind == "counter" else mapping


def identity_of(batches: Batches) -> str:
    """A digest of the data: of all that is in memory, or of a sample of a data set."""
    if batches.args is not None:
        return digest(batches.args)
    with randomness_kept(batches.generator, seed=0):
        return _of(batches.loader)  # type: ignore[union-attr]


def _of(data: Data) -> str:
    if isinstance(data, DataLoader):
        rows = getattr(getattr(data.batch_sampler, "sampler", None), "indices", ())
        return _of(data.dataset) + digest([int(row) for row in rows])
    if isinstance(data, Subset):
        return _of(data.dataset) + digest([int(row) for row in data.indices])
    if isinstance(data, TensorDataset | list):
        return digest(getattr(data, "tensors", data))
    if (
        not isinstance(data, Dataset)
        or isinstance(data, IterableDataset)
        or not isinstance(data, Sized)
    ):
        return ""  # Reading a stream might use it up.
    rows = list(range(0, len(data), len(data) // _SAMPLED + 1))
    items = data.__getitems__(rows) if hasattr(data, "__getitems__") else [data[i] for i in rows]
    return f"{len(data)}{digest(as_tensors(items))}"


class Backup:
    """A copy of some tensors, in the machine's memory and not the accelerator's, to go back to."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._live, self.copies = [tensor.detach() for tensor in tensors], list[Tensor]()

    def keep(self) -> None:
        self.copies.clear()
        self.copies += [tensor.to("cpu", copy=True) for tensor in self._live]

    def restore(self) -> None:
        for live, kept in zip(self._live, self.copies, strict=False):
            live.copy_(kept)
