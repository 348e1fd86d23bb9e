"""A checkpoint's file: the fit, the settings of its run, and that run's state."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from .._core.file import Location, Settings, located, require_writable, write
from .._core.tensors import digest
from ..network.lifted import LiftedModel
from ..prediction.fit import Fit
from ..storage.migrations import read
from ..storage.nests import decode, encode
from ..storage.packing import pack, unpack


class Checkpoint:
    """A run's file. Its ``recipe`` holds the settings which a resumed run must repeat.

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
            "state": encode(state, tensors),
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
        return decode(header["training"]["state"], tensors)


def settings_of(fit: Fit) -> Settings:
    """What the model and guide were built with, which loading a file would replace."""
    settings: Settings = dict.fromkeys(("sigma", "coupling", "per_example", "prior_scale"))
    if fit.components is not None:
        components = fit.components
        settings["fixed sigmas"] = components.sigmas
        settings |= {
            "sigma": components.mixture.sigma,
            "coupling": components.coupling,
            "density": components.density,
        }
        settings |= {
            "per_example": components.per_example,
            "weights": components.mixture.weights.tolist(),
        }
    if isinstance(module := fit.module, LiftedModel):
        settings |= {"prior_scale": module.prior_scale, "prior": repr(module.prior.custom)}
        settings["labels"] = [
            [head.ignore_index, head.label_smoothing, digest((head.class_weight, head.pos_weight))]
            for head in module.likelihood.heads().values()
        ]
    return settings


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
