"""Where a file is migrated: from what each earlier format version held to what this one holds.

``read`` does all that needs no model. The other functions are called while a file is loaded.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._core.file import Contents, Location, Settings, Tensors, read_as_written, section
from .._core.tensors import Json, json_of, json_tensor
from ..network.fingerprint import NETWORK
from ..network.lifted import LiftedModel
from ..prediction.fit import Fit

_WRAPPED = "likelihood.function."
_RENAMED_IN_4 = {"doubt.values.": "laplace.point.", "doubt.familiarity.": "laplace.ood."}


def read(path: Location, contents: Contents = "fit") -> tuple[Tensors, Settings]:
    """A file's tensors and header in today's form. The header keeps its ``version``."""
    tensors, header = read_as_written(path, contents)
    for version, migrate in ((2, _to_version_2), (3, _to_version_3), (4, _to_version_4)):
        if header["version"] < version:
            migrate(tensors, header)
    return tensors, header


def _to_version_2(_: Tensors, header: Settings) -> None:
    for fit in header["fits"]:
        fit["data"] = {"columns": [], "rows": {}}
        fit["guide"]["shared"] = []


def _to_version_3(_: Tensors, header: Settings) -> None:
    for fit in header["fits"]:
        fit["data"]["rows"].pop("targets", None)
        # A spread that was left to the data still is, if gains carry it.
        guide = fit["guide"]
        has_gains = any(name.endswith("_in_gain") for name in guide.get("patch", ()))
        guide["adaptive"] = [guide.pop("spread", None) is not None and has_gains] * 2
    if "training" in header:
        recipe = header["training"]["recipe"]
        recipe.pop("per_example", None)  # Its default has changed, and the file's own is loaded.
        recipe.setdefault("held-out data", None)


def _to_version_4(tensors: Tensors, header: Settings) -> None:
    for number, fit in enumerate(header["fits"]):
        fit["data"]["temperatures"] = {}
        if f"{number}/model/doubt" in tensors:
            _laplace_to_version_4(tensors, f"{number}/model/", f"{number}/guide/")
    if header.get("training", {}).get("recipe", {}).get("schedule") == "auto":
        header["training"]["recipe"]["schedule"] = "fall"


def _laplace_to_version_4(tensors: Tensors, model: str, guide: str) -> None:
    """It was named ``doubt``, a retrofit's covariance was its guide's, and the scale a tensor."""
    old = json_of(tensors.pop(f"{model}doubt"))
    moves = {model + before: model + after for before, after in _RENAMED_IN_4.items()}
    moves[f"{guide}scale."] = f"{model}laplace.covariance0."
    for number in range(len(old["heads"])):
        moves[f"{model}doubt.scale{number}."] = f"{model}laplace.covariance{number}."
    for before, after in moves.items():
        for name in section(tensors, before):
            tensors[after + name] = tensors.pop(before + name)
    heads = {
        site: {key: head[key] for key in ("blocks", "route", "width", "temperature")}
        | {
            "has_classes": head["classes"],
            "scale": float(tensors.pop(f"{model}laplace.covariance{number}.size")),
            "noise_factor": 1.0,  # It went into the likelihood's temperature.
        }
        for number, (site, head) in enumerate(old["heads"].items())
    }
    for name in ("likelihood.offset", "likelihood.each.0.offset"):  # That of the first head.
        if old["layers"] is not None and model + name in tensors:
            tensors[f"{model}laplace.ood.offset"] = tensors[model + name].clone()
    if old["layers"] is not None:
        tensors[f"{model}laplace.ood.output_weight"] = tensors[
            f"{model}laplace.ood.levels"
        ].new_tensor(2.0)
    settings = {key: old[key] for key in ("example", "summary")} | {
        "heads": heads,
        "is_posterior": old["is_retrofit"],
        "watched": old["layers"] and [old["layers"], _has_bare_tokens(old["example"])],
        "fingerprint": {NETWORK + name: entries for name, entries in old["stamp"].items()},
    }
    tensors[f"{model}laplace"] = json_tensor(settings)


def _has_bare_tokens(example: Json) -> bool:
    """Whether the inputs began with whole numbers and had no mask, so that one token was scored."""
    while example is not None and "dtype" not in example:
        if "attention_mask" in example.get("named", ()):
            return False
        example = next(iter(example.get("listed") or example["named"].values()))
    return example is not None and "float" not in example["dtype"]


class ModelState(NamedTuple):
    """A file's ``state`` of a model and its ``params``, and what those have to match.

    That is the ``expected`` tensors' shapes, and the ``fixed`` entries of the header.
    """

    state: Tensors
    params: Tensors
    expected: Tensors
    fixed: Sequence[str]


def migrate_model(saved: ModelState, version: int, fit: Fit, settings: Settings) -> ModelState:
    """The model's tensors under today's names and shapes, which depend on the ``fit`` to fill."""
    if version < 2:
        saved = _model_to_version_2(saved, fit, settings["kind"] == "hand-written")
    if version < 3:
        of_likelihood = section(saved.expected, "likelihood.")
        units = (f"likelihood.{name}" for name in of_likelihood if f".{name}".endswith(".unit"))
        ones = {name: torch.ones_like(saved.expected[name]) for name in units}
        saved = saved._replace(state=saved.state | ones)
    return saved


def _model_to_version_2(saved: ModelState, fit: Fit, was_hand_written: bool) -> ModelState:
    state, params, expected, fixed = saved
    if fit.module is not fit.model and not state and was_hand_written:
        if isinstance(fit.module, LiftedModel):  # A wrapped model was known by its pyro.params.
            state, params = {name.partition(".")[2]: t for name, t in params.items()}, {}
        expected, fixed = {name: t for name, t in expected.items() if name in state}, []
    elif f"{_WRAPPED}temperature" in state.keys() - expected.keys():
        del state["likelihood.temperature"]  # A Likelihood was wrapped as any function is.
        state = {name.replace(_WRAPPED, "likelihood."): t for name, t in state.items()}
        fixed = ["kind", "sites"]
    for name in expected.keys() & state.keys():
        if name.startswith("likelihood.") and state[name].shape == (1,):  # All channels' noise.
            state[name] = state[name].expand_as(expected[name])
    return ModelState(state, params, expected, fixed)


def finish_loading(fit: Fit, version: int, settings: Settings, tensors: Tensors) -> None:
    """Give a loaded fit what its file's version kept elsewhere, or not at all."""
    model = fit.module
    if not isinstance(model, LiftedModel):
        return
    if version < 3:  # The header held these few settings. The rest stay the model's.
        for head in model.likelihood.heads().values():
            head.offset = head.shift = head.stretch = head.origin = None
            head.takes_probabilities = settings.get("probabilities", False)
        prior, model.posthoc = model.prior, None
        prior.scale = settings.get("prior_scale", prior.scale)
        prior.starts = section(tensors, "starts/")
        prior.centred = set(settings.get("centred", ())) - prior.custom.keys()
    if version < 4 and (posthoc := fit.posthoc()) is not None:  # It knew only a few weights.
        model.posthoc = posthoc.at_point(posthoc.point, fit.fitted_tensors())


def recipe_state(saved: Settings, fresh: Settings, epochs: int, steps: int, done: bool) -> Settings:
    """A ``Recipe``'s state, from a checkpoint before version 4, which had none.

    Its run took so many ``epochs`` of so many ``steps``. What it lacks comes from a ``fresh``
    state.
    """
    state = fresh | {"seed": saved["seed"], "finished": done}
    state["clock"] = fresh["clock"] | {"epochs": epochs, "steps": epochs * steps}
    if "average" not in saved:  # Before version 3 the recipe was another.
        return state
    history = saved["history"]
    noise = {"spread": saved["spread"], "spreads": history["spread"], "sigmas": history["sigma"]}
    kept = {key: saved[key] for key in ("average", "earlier", "units", "trials")}
    return state | kept | {"started": True, "untrained": saved["start"], "noise": noise}
