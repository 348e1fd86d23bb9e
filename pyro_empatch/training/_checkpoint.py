"""A saved file with everything else that a run needs in order to go on."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .._data import Data, seeded
from .._fits import Fit, Settings
from .._storage import Location, pack, read, remove_leftovers, unpack, write


class Checkpoint:
    """``recipe`` holds the settings that must not change between a run and its resumption."""

    def __init__(self, path: Location, fit: Fit, recipe: Settings) -> None:
        self.path, self.fit = path, fit
        settings = pack(fit)[1]["fits"][0]
        fixed = {key: settings["guide"].get(key) for key in ("sigma", "coupling", "per_example")}
        self.recipe = recipe | fixed | {"prior_scale": settings["model"].get("prior_scale")}

    def write(self, state: Settings) -> None:
        tensors, header = pack(self.fit, resumable=True)
        header["training"] = {"recipe": self.recipe, "state": _encode(state, tensors)}
        write(self.path, tensors, header)
        remove_leftovers(self.path)

    def resume(self) -> Settings | None:
        """Load the model and guide, and return the rest; None if there is no file yet."""
        if not Path(self.path).exists():
            return None
        tensors, header = read(self.path)
        if "training" not in header:
            raise ValueError(
                f"{self.path} was written by save, not by fit, and would be overwritten. "
                "Load it with load, and give checkpoint= another path."
            )
        for key, value in self.recipe.items():
            saved = header["training"]["recipe"].get(key)
            if saved != value:
                raise ValueError(
                    f"{self.path} is from a run with {key} = {saved!r}, and this one has "
                    f"{value!r}. Repeat that run's settings, or give checkpoint= another path."
                )
        unpack(self.path, self.fit, tensors, header)
        return _decode(header["training"]["state"], tensors)


@contextmanager
def loaded_first(path: Location | None, fit: Fit) -> Iterator[None]:
    """Load a checkpoint's fit, whose sites may differ from a new one's, to build the run on it.

    If the run is then refused, the fit goes back to what it was.
    """
    if path is None or not Path(path).is_file() or fit.lifted is None or not fit.components:
        yield
        return
    tensors, header = pack(fit, resumable=True)
    before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    unpack(path, fit, *read(path))
    try:
        yield
    except BaseException:
        unpack(path, fit, before, header, check=False)
        raise


def random_state(generator: torch.Generator | None) -> Settings:
    """Every generator that shuffling, drawing or augmentation is likely to use."""
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "loader": None if generator is None else generator.get_state(),
    }


def set_random_state(state: Settings, generator: torch.Generator | None) -> None:
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if generator is not None and state["loader"] is not None:
        generator.set_state(state["loader"])


@contextmanager
def randomness_kept(generator: torch.Generator | None, seed: int | None = None) -> Iterator[None]:
    """What is drawn inside takes nothing from the run. With a ``seed`` it is the same each time."""
    state = random_state(generator)
    try:
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
        with nullcontext() if seed is None else seeded(seed):
            yield
    finally:
        set_random_state(state, generator)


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
