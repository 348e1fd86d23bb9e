"""A fit as named tensors and a header, and the way back."""

from collections.abc import Callable, Mapping
from dataclasses import asdict

import torch
from torch import Tensor, nn

from .._data import fingerprint
from .._fits import Fit, Provenance, Settings, mark_fitted, provenance_of, remember
from .._model import LiftedModel, Likelihood, bind, prior_of
from .._network import split_factor
from .file import Location

Tensors = dict[str, Tensor]
_WRAPPED = "likelihood.function."


def pack(
    fit: Fit, *, patch_only: bool = False, resumable: bool = False
) -> tuple[Tensors, Settings]:
    """The live tensors, not copies, and the header that goes with them."""
    tensors: Tensors = {}
    fits = []
    for number, member in enumerate(fit.members):
        module, guide = member.module, member.settings()
        if not any(True for _ in member.guide.parameters()):
            raise ValueError(
                "The guide has no state yet. Train it, or call it once, before saving."
            )
        backbone = _backbone_fingerprint(module) if patch_only else None
        data = {"columns": member.columns.known, "rows": asdict(provenance_of(member.guide))}
        fits.append(
            {"model": _model_settings(module), "guide": guide, "backbone": backbone, "data": data}
        )
        starts = {}
        if isinstance(module, LiftedModel):
            centres = prior_of(module).starts.items()
            starts = {k: t for k, t in centres if resumable or k in module.site_names}
        parts = _model_state(module, patch_only), *member.tensors(), starts
        for section, own in zip(("model", "guide", "params", "starts"), parts, strict=True):
            tensors |= {f"{number}/{section}/{name}": tensor for name, tensor in own.items()}
    weights = None if fit.member_weights is None else fit.member_weights.tolist()
    return tensors, {"fits": fits, "ensemble_weights": weights}


def unpack(path: Location, fit: Fit, tensors: Tensors, header: Settings) -> None:
    members, weights = fit.members, header["ensemble_weights"]
    try:
        if len(members) != len(header["fits"]):
            raise ValueError(
                f"it holds {len(header['fits'])} fit(s), not {len(members)}. "
                "To load an ensemble, gather as many freshly built guides."
            )
        steps = [
            _prepare(member, _section(tensors, f"{number}/"), header["fits"][number])
            for number, member in enumerate(members)
        ]
    except ValueError as error:
        raise ValueError(f"{path} does not match: {error}") from None
    for restore in steps:
        restore()
    if weights is not None and fit.member_weights is not None:
        fit.member_weights.copy_(fit.member_weights.new_tensor(weights))


def _prepare(fit: Fit, tensors: Tensors, settings: Settings) -> Callable[[], None]:
    """Check everything, change nothing, and return the function that loads."""
    module, own, patch_only = fit.module, fit.settings(), settings["backbone"] is not None
    state, guide_state, params = (_section(tensors, f"{s}/") for s in ("model", "guide", "params"))
    expected = _model_state(module, patch_only)
    fixed = ["kind", "likelihood", "class_dim", "sites"]
    if module is not fit.model and not state and settings["model"]["kind"] == "hand-written":
        # The first release knew a wrapped model only by its pyro.params.
        if isinstance(module, LiftedModel):
            state, params = {name.partition(".")[2]: t for name, t in params.items()}, {}
        expected, fixed = {name: t for name, t in expected.items() if name in state}, []
    elif f"{_WRAPPED}temperature" in state.keys() - expected.keys():
        # It also wrapped a Likelihood that lift was given, as it did any function.
        del state["likelihood.temperature"]
        state = {name.replace(_WRAPPED, "likelihood."): t for name, t in state.items()}
        fixed = ["kind", "sites"]
    for name, own_tensor in expected.items():
        if name.startswith("likelihood.") and name.endswith(".unit") and name not in state:
            state[name] = torch.ones_like(own_tensor)  # Before version 3, targets had no units.
        elif name.startswith("likelihood.") and name in state:
            if name.endswith("temperature"):  # There may be one for each output.
                expected[name] = state[name]
            elif state[name].shape == (1,):  # The first release gave all channels one noise.
                state[name] = state[name].expand_as(own_tensor)
    _same("model", _model_settings(module), settings["model"], fixed)
    patch = ["patch"] if own.get("patch") else []
    guides = (each | {"patch": _chosen_patch(each)} for each in (own, settings["guide"]))
    _same("guide", next(guides), next(guides), ["kind", "num_components", "pin_zero", *patch])
    _same_shapes("model", expected, state)
    _same_shapes("guide", fit.expected(guide_state, settings["guide"]), guide_state)
    if patch_only and settings["backbone"] != _backbone_fingerprint(module):
        raise ValueError(
            "it holds a patch alone, and the network's other weights are not those it was trained "
            "on (the backbone's fingerprint differs). Load those weights into the network first."
        )

    def restore() -> None:
        if isinstance(module, LiftedModel):
            for name, head in module.likelihood.named_modules(prefix="likelihood"):
                if isinstance(head, Likelihood) and f"{name}.temperature" in state:
                    head.temperature = state[f"{name}.temperature"].to(head.temperature, copy=True)
            module.likelihood.takes_probabilities = settings["model"].get("probabilities", False)
        data = settings["data"]
        fit.columns.known = data["columns"]
        remember(fit.guide, Provenance(**data["rows"]))
        if module is not None:
            module.load_state_dict(state, strict=False)
        if isinstance(module, LiftedModel):
            module.prior_scale = settings["model"].get("prior_scale", module.prior_scale)
            prior = prior_of(module)
            prior.centred = set(settings["model"].get("centred", ())) - prior.own.keys()
            prior.starts = _section(tensors, "starts/")
        fit.restore(guide_state, params, settings["guide"])
        if patch_only:
            fit.write_mean()
        mark_fitted(fit.model, fit.guide)

    return restore


def _chosen_patch(guide: Settings) -> list[str]:
    """The patch as its user chose it, before the guide added factors or spared a wide matrix."""
    chosen = {*guide.get("patch", ()), *guide.get("shared", ())}
    return [name for name in guide.get("latents", ()) if name in chosen and not split_factor(name)]


def _section(tensors: Tensors, prefix: str) -> Tensors:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _model_state(module: nn.Module | None, patch_only: bool) -> Tensors:
    state = {} if module is None else module.state_dict()
    odd = [name for name, value in state.items() if not isinstance(value, Tensor)]
    if odd:
        raise TypeError(f"The model's state {odd[0]!r} is not a tensor, so it would need pickle.")
    if patch_only and isinstance(module, LiftedModel):
        weights = {name for name, _ in module.net.named_parameters("net", remove_duplicate=False)}
        return {name: value for name, value in state.items() if name not in weights}
    return state


def _backbone_fingerprint(module: nn.Module | None) -> str:
    if not isinstance(module, LiftedModel):
        raise TypeError("patch_only=True needs a model made by lift.")
    return fingerprint(bind(module).points)


def _model_settings(module: nn.Module | None) -> Settings:
    if not isinstance(module, LiftedModel):
        return {"kind": "hand-written"}
    likelihood = module.likelihood
    return {
        "kind": "lifted",
        "likelihood": likelihood.name,
        "class_dim": likelihood.class_dim if likelihood.name == "categorical" else None,
        "sites": list(module.site_names),
        "num_data": module.num_data,
        "prior_scale": module.prior_scale,
        "probabilities": likelihood.takes_probabilities,
        "centred": sorted(prior_of(module).centred),
    }


def _same(what: str, own: Settings, saved: Settings, keys: list[str]) -> None:
    for key in keys:
        if own.get(key) != saved.get(key):
            raise ValueError(
                f"it was saved from a {what} with {key} = {saved.get(key)!r:.200}, and this one "
                f"has {own.get(key)!r:.200}. Build the {what} as it was built then."
            )


def _same_shapes(what: str, own: Mapping[str, Tensor], saved: Tensors) -> None:
    for name in sorted(own.keys() | saved.keys()):
        here, there = (tuple(d[name].shape) if name in d else "nothing" for d in (own, saved))
        if here != there:
            raise ValueError(
                f"for {name!r} it holds {there}, and the {what} has {here}. "
                f"Build the {what} as it was built then."
            )
