"""``save`` and ``load``: a fit as named tensors and a header, and the way back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict

from torch import Tensor, nn

from .._core.file import VERSION, Location, Settings, Tensors, section, write
from .._core.tensors import checksum
from .._program.arguments import Model
from .._program.record import Provenance
from ..laplace.weights import LaplaceComponents, draw_from_laplace
from ..network.gains import split_factor
from ..network.lifted import LiftedModel, has_free_shape
from ..network.settings import CENTRE, SETTINGS, check_state
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from .guides import guide_format
from .migrations import ModelState, finish_loading, migrate_model, read

_OTHER_BACKBONE = (
    "it holds a patch alone, and the network's other weights are not those it was trained on (the "
    "backbone's fingerprint differs). Load those weights into the network first."
)


_FIXED = ("kind", "likelihood", "class_dim")
"""What the header and the model must agree on, besides the sites."""


def pack(fit: Fit, *, patch_only: bool = False) -> tuple[Tensors, Settings]:
    """The live tensors, not copies, and the header that goes with them."""
    tensors: Tensors = {}
    fits = []
    for number, member in enumerate(fit.members):
        module, guide = member.module, guide_format(member)
        settings = {"model": _model_settings(module), "guide": guide.settings()}
        if next(member.guide.parameters(), None) is None:
            raise ValueError(
                "The guide has no state yet. Train it, or call it once, before saving."
            )
        backbone = _backbone_checksum(module, settings["guide"]) if patch_only else None
        data = {"columns": member.columns.known, "rows": asdict(member.record.rows)}
        data["temperatures"] = member.record.temperatures()
        fits.append(settings | {"backbone": backbone, "data": data})
        parts = _model_state(module, patch_only), *guide.tensors()
        for owner, part in zip(("model", "guide", "params"), parts, strict=True):
            tensors |= {f"{number}/{owner}/{name}": tensor for name, tensor in part.items()}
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
                section(tensors, f"{number}/"),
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
    module, guide, patch_only = fit.module, guide_format(fit), settings["backbone"] is not None
    is_retrofit = settings["guide"]["kind"] == LaplaceComponents.kind
    if is_retrofit and (fit.lifted is None or fit.components is None):
        raise ValueError(
            "it holds a retrofit. Load it into a lifted model and an EnsemblePatchGuide."
        )
    built = guide.comparable(settings["guide"])
    state, guide_state, params = (section(tensors, f"{s}/") for s in ("model", "guide", "params"))
    fixed: Sequence[str] = (
        _FIXED if is_retrofit else (*_FIXED, "sites")
    )  # A retrofit brings its own.
    saved = ModelState(state, params, _model_state(module, patch_only), fixed)
    state, params, expected, fixed = migrate_model(saved, version, fit, settings["model"])
    _same("model", _model_settings(module), settings["model"], fixed)
    if not is_retrofit:
        _same_guide(built, settings["guide"])
    _same_shapes("model", expected, state)
    if not is_retrofit:
        _same_shapes("guide", guide.expected(guide_state, settings["guide"]), guide_state)
    if isinstance(module, LiftedModel) and SETTINGS in state:
        check_state(state, module.net, module.likelihood, module.prior)
    if patch_only and settings["backbone"] != _backbone_checksum(module, settings["guide"]):
        raise ValueError(_OTHER_BACKBONE)

    def restore() -> None:
        fit.columns.known = settings["data"]["columns"]
        fit.record.rows = Provenance(**settings["data"]["rows"])
        fit.record.take_temperatures(settings["data"]["temperatures"])
        if module is not None:
            module.load_state_dict(state, strict=False)
        if is_retrofit and fit.lifted is not None:
            fit.lifted.set_sites(settings["model"]["sites"])
            draw_from_laplace(fit.guide)
        guide.restore(guide_state, params, settings["guide"])
        finish_loading(fit, version, settings["model"], tensors)
        if patch_only and not is_retrofit:
            fit.write_mean()
        fit.mark_fitted()

    return restore


def _same_guide(built: Settings, saved: Settings) -> None:
    keys = ["kind", "num_components", "pin_zero"]
    if built.get("patch"):
        keys.append("patch")
    built, saved = (guide | {"patch": _chosen_patch(guide)} for guide in (built, saved))
    _same("guide", built, saved, keys)


def _chosen_patch(guide: Settings) -> list[str]:
    """The patch as its user chose it, before the guide added factors or spared a wide matrix."""
    chosen = {*guide.get("patch", ()), *guide.get("shared", ())}
    return [name for name in guide.get("latents", ()) if name in chosen and not split_factor(name)]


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


def _backbone_checksum(module: nn.Module | None, guide: Settings) -> str:
    """The digest of the weights that a patch leaves out, which for a retrofit are all."""
    if not isinstance(module, LiftedModel):
        raise TypeError("patch_only=True needs a model made by lift.")
    whole = guide["kind"] == LaplaceComponents.kind
    return checksum(dict(module.net.named_parameters()) if whole else module.bind().points)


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


def _same(what: str, built: Settings, saved: Settings, keys: Sequence[str]) -> None:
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
