"""``save`` and ``load``: a fit as named tensors and a header, and the way back."""

from collections.abc import Callable, Mapping
from dataclasses import asdict

import torch
from torch import Tensor, nn

from .._core.tensors import fingerprint
from .._family.scales import scale_of
from .._program.calling import Model
from .._program.record import Provenance
from ..guide.state import SCALE
from ..network.gains import split_factor
from ..network.lifted import LiftedModel
from ..network.settings import CENTRE, SETTINGS, check_state, has_free_shape
from ..prediction.fit import Fit, Settings, Source
from ..prediction.kinds import resolve
from ..prediction.mixtures import RETROFIT
from .file import VERSION, Location, read, write

Tensors = dict[str, Tensor]
_WRAPPED = "likelihood.function."
_OTHER_BACKBONE = (
    "it holds a patch alone, and the network's other weights are not those it was trained on (the "
    "backbone's fingerprint differs). Load those weights into the network first."
)
_FIXED = ["kind", "likelihood", "class_dim", "sites"]


def pack(fit: Fit, *, patch_only: bool = False) -> tuple[Tensors, Settings]:
    """The live tensors, not copies, and the header that goes with them."""
    tensors: Tensors = {}
    fits = []
    for number, member in enumerate(fit.members):
        module, guide = member.module, member.settings()
        if not any(True for _ in member.guide.parameters()):
            raise ValueError(
                "The guide has no state yet. Train it, or call it once, before saving."
            )
        backbone = _backbone_fingerprint(module, member.is_retrofit) if patch_only else None
        data = {"columns": member.columns.known, "rows": asdict(member.record.rows)}
        data["temperatures"] = member.record.temperatures()
        fits.append(
            {"model": _model_settings(module), "guide": guide, "backbone": backbone, "data": data}
        )
        parts = _model_state(module, patch_only), *member.tensors()
        for section, part in zip(("model", "guide", "params"), parts, strict=True):
            tensors |= {f"{number}/{section}/{name}": tensor for name, tensor in part.items()}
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
            _prepare(
                member,
                _section(tensors, f"{number}/"),
                header["fits"][number],
                header.get("version", VERSION),
            )
            for number, member in enumerate(members)
        ]
    except ValueError as error:
        raise ValueError(f"{path} does not match: {error}") from None
    for restore in steps:
        restore()
    if weights is not None and fit.member_weights is not None:
        fit.member_weights.copy_(fit.member_weights.new_tensor(weights))


def _prepare(fit: Fit, tensors: Tensors, settings: Settings, version: int) -> Callable[[], None]:
    """Check everything, change nothing, and return the function that loads."""
    if settings["guide"]["kind"] == RETROFIT:
        return _prepare_retrofit(fit, tensors, settings)
    module, built, patch_only = fit.module, fit.settings(), settings["backbone"] is not None
    built = fit.comparable(built, settings["guide"])
    state, guide_state, params = (_section(tensors, f"{s}/") for s in ("model", "guide", "params"))
    expected = _model_state(module, patch_only)
    fixed = _FIXED
    if version == 1:
        state, params, expected, fixed = _from_version_1(fit, settings, state, params, expected)
    if version < 3:
        units = (
            name for name in expected if name.startswith("likelihood.") and name.endswith(".unit")
        )
        state |= {name: torch.ones_like(expected[name]) for name in units}
    _same("model", _model_settings(module), settings["model"], fixed)
    patch = ["patch"] if built.get("patch") else []
    guides = (each | {"patch": _chosen_patch(each)} for each in (built, settings["guide"]))
    _same("guide", next(guides), next(guides), ["kind", "num_components", "pin_zero", *patch])
    _same_shapes("model", expected, state)
    _same_shapes("guide", fit.expected(guide_state, settings["guide"]), guide_state)
    if isinstance(module, LiftedModel) and SETTINGS in state:
        check_state(state, module.net, module.likelihood, module.prior)
    if patch_only and settings["backbone"] != _backbone_fingerprint(module):
        raise ValueError(_OTHER_BACKBONE)

    def restore() -> None:
        if isinstance(module, LiftedModel) and SETTINGS not in state:
            _adopt_older_settings(module, settings["model"], _section(tensors, "starts/"))
        data = settings["data"]
        fit.columns.known = data["columns"]
        fit.record.rows = Provenance(**data["rows"])
        fit.record.take_temperatures(data["temperatures"])
        if module is not None:
            module.load_state_dict(state, strict=False)
        fit.restore(guide_state, params, settings["guide"])
        if patch_only:
            fit.write_mean()
        fit.mark_fitted()

    return restore


def _prepare_retrofit(fit: Fit, tensors: Tensors, settings: Settings) -> Callable[[], None]:
    """The same for a retrofit, whose file decides on the sites and on the kind of guide."""
    if (model := fit.lifted) is None or fit.components is None:
        raise ValueError(
            "it holds a retrofit. Load it into a lifted model and an EnsemblePatchGuide."
        )
    state, guide_state = (_section(tensors, f"{s}/") for s in ("model", "guide"))
    _same("model", _model_settings(model), settings["model"], _FIXED[:-1])
    _same_shapes("model", _model_state(model, settings["backbone"] is not None), state)
    check_state(state, model.net, model.likelihood, model.prior)
    if settings["backbone"] not in (
        None,
        settings["backbone"] and _backbone_fingerprint(model, True),
    ):
        raise ValueError(_OTHER_BACKBONE)

    def restore() -> None:
        model.set_sites(settings["model"]["sites"])
        model.load_state_dict(state, strict=False)
        assert model.doubt is not None
        (head,) = model.doubt.heads.values()
        fit.guide.state.take_scale(fit.guide, scale_of(_section(guide_state, SCALE)), head.blocks)
        fit.guide.load_state_dict(guide_state)
        fit.mark_fitted()

    return restore


def _adopt_older_settings(model: LiftedModel, saved: Settings, starts: Tensors) -> None:
    """Take the few settings that a header held before version 3. The rest stay the model's."""
    for head in model.likelihood.heads().values():
        head.offset = head.shift = head.stretch = None  # type: ignore[assignment]
        head.takes_probabilities = saved.get("probabilities", False)
    prior, model.doubt = model.prior, None
    prior.scale, prior.starts = saved.get("prior_scale", prior.scale), starts
    prior.centred = set(saved.get("centred", ())) - prior.custom.keys()


def _from_version_1(
    fit: Fit, settings: Settings, state: Tensors, params: Tensors, expected: Tensors
) -> tuple[Tensors, Tensors, Tensors, list[str]]:
    """The tensors under today's names, those to expect, and the settings that must match.

    Unlike the header's migration, this needs the model that the file is loaded into.
    """
    fixed = _FIXED
    if fit.module is not fit.model and not state and settings["model"]["kind"] == "hand-written":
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
    return state, params, expected, fixed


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
        weights |= {CENTRE + name for name in module.bind().points}
        return {name: value for name, value in state.items() if name not in weights}
    return state


def _backbone_fingerprint(module: nn.Module | None, whole: bool = False) -> str:
    if not isinstance(module, LiftedModel):
        raise TypeError("patch_only=True needs a model made by lift.")
    return fingerprint(dict(module.net.named_parameters()) if whole else module.bind().points)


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
    }


def _same(what: str, built: Settings, saved: Settings, keys: list[str]) -> None:
    for key in keys:
        if built.get(key) != saved.get(key):
            raise ValueError(
                f"it was saved from a {what} with {key} = {saved.get(key)!r:.200}, and this one "
                f"has {built.get(key)!r:.200}. Build the {what} as it was built then."
            )


def _same_shapes(what: str, built: Mapping[str, Tensor], saved: Tensors) -> None:
    for name in sorted(built.keys() | saved.keys()):
        here, there = (tuple(d[name].shape) if name in d else "nothing" for d in (built, saved))
        if here != there and not (what == "model" and has_free_shape(name)):
            raise ValueError(
                f"for {name!r} it holds {there}, and the {what} has {here}. "
                f"Build the {what} as it was built then."
            )


def save(path: Location, model: Model, guide: Source, *, patch_only: bool = False) -> None:
    """Write the model and guide to one safetensors file, with no pickle and no training data.

    :param patch_only: leave out the network's own parameters, and keep their fingerprint.
    """
    write(path, *pack(resolve(model, guide), patch_only=patch_only))


def load(path: Location, model: Model, guide: Source) -> None:
    """Fill a model and guide, built as the saved ones were, from a file or a checkpoint.

    It needs no data. The file's weights, σ, coupling, prior and options for labels replace those
    given to the constructors. If the file does not fit, nothing is changed.
    """
    unpack(path, resolve(model, guide, to_change=True), *read(path))
