"""One model and its guide as tensors and settings, and the way back."""

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from .._data.seeding import seeded
from .._family.mixture import Mixture
from ..guide import EnsemblePatchGuide
from ..guide._base import escape
from ..network import LiftedModel
from ..network._calling import Model
from ..network._sharing import mark_fitted
from ._file import fingerprint

_ADOPTED = ("coupling", "density", "per_example", "resampling_seed", "bootstrapped")


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def prefixed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def capture(
    model: Model, guide: Any, *, patch_only: bool = False
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The live tensors, not copies, and the settings that go with them."""
    _require_supported(model, guide)
    if not any(True for _ in guide.parameters()):
        raise ValueError("The guide has no state yet. Train it, or call it once, before saving.")
    settings: dict[str, Any] = {
        "model": _model_settings(model),
        "guide": _guide_settings(guide),
        "backbone": None,
    }
    if patch_only:
        settings["backbone"] = _backbone_fingerprint(model)
    tensors = prefixed(_model_state(model, patch_only), "model/")
    tensors |= prefixed(guide.state_dict(), "guide/")
    if isinstance(guide, EnsemblePatchGuide) and not isinstance(model, nn.Module):
        store = pyro.get_param_store()._params
        lost = [name for name in guide._param_names if name not in store]
        if lost:
            raise ValueError(
                f"The model's parameters {lost[:3]} are no longer in Pyro's param store. "
                "Save before calling clear_param_store."
            )
        own = {name: store[name] for name in guide._param_names}
        tensors |= prefixed(own | guide._loaded_params, "params/")
    return tensors, settings


def prepare_restore(
    model: Model, guide: Any, tensors: Mapping[str, Tensor], settings: Mapping[str, Any]
) -> Callable[[], None]:
    """Check everything, change nothing, and return the function that loads."""
    _require_supported(model, guide)
    ours = isinstance(guide, EnsemblePatchGuide)
    if not ours and not any(True for _ in guide.parameters()):
        if not isinstance(model, LiftedModel) or model._has_own_sites:
            raise ValueError(f"Call the {type(guide).__name__} once with data before loading it.")
        with poutine.block(), seeded(0):
            guide(None)
    fixed = ("kind", "likelihood", "class_dim", "sites")
    _same("model", _model_settings(model), settings["model"], fixed)
    keys = ("kind", "num_components", "pin_zero") + (("patch",) if ours and guide._locs else ())
    _same("guide", _guide_settings(guide), settings["guide"], keys)
    patch_only = settings["backbone"] is not None
    model_state, guide_state = section(tensors, "model/"), section(tensors, "guide/")
    _same_shapes("model", _model_state(model, patch_only), model_state)
    if not ours:
        _same_shapes("guide", guide.state_dict(), guide_state)
    elif guide._locs:
        means = {key: value for key, value in guide_state.items() if key.startswith("[")}
        _same_shapes("guide", dict(guide.named_parameters()), means)
    if patch_only and settings["backbone"] != _backbone_fingerprint(model):
        raise ValueError(
            "it holds a patch alone, and the network's other weights are not those it was trained "
            "on (the backbone's fingerprint differs). Load those weights into the network first."
        )

    def restore() -> None:
        if isinstance(model, nn.Module):
            model.load_state_dict(model_state, strict=not patch_only)
        if isinstance(model, LiftedModel):
            model.prior_scale = settings["model"]["prior_scale"]
        if ours:
            _restore_settings(guide, guide_state, settings["guide"])
            guide._loaded_params = section(tensors, "params/")
            guide._restore_params()
        guide.load_state_dict(guide_state)
        mark_fitted(model, guide)

    return restore


def _require_supported(model: Model, guide: Any) -> None:
    if not isinstance(guide, nn.Module):
        raise TypeError("Only autoguides and other nn.Module guides can be saved and loaded.")
    if getattr(guide, "_loose_buffers", False):
        raise TypeError(
            "The model is a function that runs a network with buffers, such as BatchNorm's "
            "statistics, which would be lost. Make it a PyroModule that owns the network."
        )
    if not isinstance(guide, EnsemblePatchGuide) and not isinstance(model, nn.Module):
        raise TypeError(
            f"With {type(guide).__name__}, the model must be lifted or an nn.Module, since its "
            "pyro.param values could not be found. Use pyro.get_param_store().save instead."
        )


def _model_state(model: Model, patch_only: bool) -> dict[str, Tensor]:
    state = model.state_dict() if isinstance(model, nn.Module) else {}
    odd = [name for name, value in state.items() if not isinstance(value, Tensor)]
    if odd:
        raise TypeError(f"The model's state {odd[0]!r} is not a tensor, so it would need pickle.")
    if patch_only and isinstance(model, LiftedModel):
        weights = {f"net.{name}" for name, _ in model.net.named_parameters(remove_duplicate=False)}
        return {name: value for name, value in state.items() if name not in weights}
    return state


def _backbone_fingerprint(model: Model) -> str:
    if not isinstance(model, LiftedModel):
        raise TypeError("patch_only=True needs a model made by lift.")
    return fingerprint({weight.name: weight.value for weight in model._points})


def _model_settings(model: Model) -> dict[str, Any]:
    if not isinstance(model, LiftedModel):
        return {"kind": "hand-written"}
    return {
        "kind": "lifted",
        "likelihood": model.likelihood.name,
        "class_dim": getattr(model.likelihood, "class_dim", None),
        "sites": list(model.site_names),
        "num_data": model.num_data,
        "prior_scale": model.prior_scale,
    }


def _guide_settings(guide: Any) -> dict[str, Any]:
    if not isinstance(guide, EnsemblePatchGuide):
        return {"kind": type(guide).__name__}
    return {
        "kind": "EnsemblePatchGuide",
        "num_components": guide.num_components,
        "sigma": guide.sigma,
        "pin_zero": guide._pin_zero,
        "latents": list(guide._locs),
        "patch": guide._patch,
        "real_supports": guide._real_supports,
        **{name: getattr(guide, f"_{name}") for name in _ADOPTED},
    }


def _restore_settings(guide: Any, state: Mapping[str, Tensor], settings: Mapping[str, Any]) -> None:
    for name in _ADOPTED:
        setattr(guide, f"_{name}", settings[name])
    guide._real_supports = settings["real_supports"]
    guide._mixture = Mixture(guide.num_components, state["weights"], settings["sigma"])
    with torch.inference_mode(False):
        guide._adopt({name: state[escape(name)] for name in settings["latents"]}, settings["patch"])


def _same(
    what: str, own: Mapping[str, Any], saved: Mapping[str, Any], keys: tuple[str, ...]
) -> None:
    for key in keys:
        if own.get(key) != saved.get(key):
            raise ValueError(
                f"it was saved from a {what} with {key} = {saved.get(key)!r:.200}, and this one "
                f"has {own.get(key)!r:.200}. Build the {what} as it was built then."
            )


def _same_shapes(what: str, own: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    for name in sorted(own.keys() | saved.keys()):
        here, there = (tuple(d[name].shape) if name in d else "nothing" for d in (own, saved))
        if here != there:
            raise ValueError(
                f"for {name!r} it holds {there}, and the {what} has {here}. "
                f"Build the {what} as it was built then."
            )
