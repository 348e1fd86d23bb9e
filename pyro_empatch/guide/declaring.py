"""Show a guide's parameters to ``SVI`` and to Pyro's store, and take a fit that is loaded there."""

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import nn

from .._core.foreign import is_traced, without_handlers
from .._core.processes import GLOBAL_STATE
from .._program.calling import lifted_in, placement_of
from .._program.record import record_of
from ..network.lifted import declare_model, is_calibrated, what_the_store_lacks
from ..network.store import declare
from .state import GuideState
from .stored import (
    CALIBRATED,
    StoredGuide,
    fit_to_restore,
    has_loaded_guides,
    note_living,
    publish,
    refresh,
    refusal,
    restore,
    stored_guides,
)


def declare_guide(guide: AutoGuide) -> None:
    """Follow a lifted network's device and type, and show the means to Pyro."""
    state: GuideState = guide.state
    heed_the_store(guide)
    if (model := lifted_in(guide.model)) is not None:
        placement_of(model).precise.adopt(guide, state.components.like)
        sites = state.components.sites.items()
        model.site_map.factors |= {k: s.shape for k, s in sites if s.role == "factor"}
    _show(guide)


def _show(guide: AutoGuide) -> None:
    state: GuideState = guide.state
    note_living(guide, state.prefix)
    parameters = state.components.learned() | state.components.local_parameters()
    declare(_owner(guide), state.prefix, parameters)
    if _has_extras(guide) and state.is_declared() and not is_traced():
        live = {"weights": state.components.mixture.weights, **state.components.own_buffers()}
        if not refresh(state.prefix, live):
            publish_extras(guide)


def publish_extras(guide: AutoGuide) -> None:
    """Put what a later guide needs beside the parameters, if those are in Pyro's store."""
    state: GuideState = guide.state
    extras = {}
    if _has_extras(guide):
        extras = state.extras(guide) | state.components.own_buffers()
        extras["weights"] = state.components.mixture.weights
    if (model := lifted_in(guide.model)) is not None and is_calibrated(model):
        extras[CALIBRATED] = torch.ones((), device="cpu")
    with GLOBAL_STATE, torch.inference_mode(False):
        publish(_owner(guide), state.prefix, extras)


def _has_extras(guide: AutoGuide) -> bool:
    """A lifted network's mixture has none that stock ``SVI`` changes."""
    state: GuideState = guide.state
    return bool(state.components.own_buffers()) or lifted_in(guide.model) is None


def _owner(guide: AutoGuide) -> nn.Module | None:
    """What its stored entries die with. A posterior's outlive it, as ``AutoNormal``'s do."""
    state: GuideState = guide.state
    if state.components.has_fixed_scale or lifted_in(guide.model) is not None:
        return guide
    return inner if isinstance(inner := without_handlers(guide.model), nn.Module) else None


def heed_the_store(guide: AutoGuide) -> None:
    """Take a fit that has been loaded into Pyro's store since the set-up, or say why not."""
    state: GuideState = guide.state
    if not (state.heeds_store and state.components.keys and has_loaded_guides()):
        return
    with GLOBAL_STATE, torch.inference_mode(False):
        latents = state.components.keys.keys()
        loaded = {s.prefix: s for s in stored_guides() if s.is_loaded and s.means.keys() == latents}
        if state.prefix in loaded:
            take_stored(guide, loaded[state.prefix])
        elif loaded and not _is_trained(guide):
            if stored := fit_to_restore(latents, state.prefix, reading=None):
                take_stored(guide, stored)
        elif loaded and not state.is_declared():
            raise refusal("it holds another guide's fit, and this one has a fit of its own")


def take_stored(guide: AutoGuide, stored: StoredGuide) -> None:
    """Become the ``stored`` fit, or raise if the store lacks any part of it."""
    state: GuideState = guide.state
    if (model := lifted_in(guide.model)) is not None:
        is_own = stored.prefix == state.prefix
        lacking = what_the_store_lacks(model) if is_own else "the names of this network's guide"
        if CALIBRATED in stored.state_dict():
            lacking = "the calibration"
        if lacking is not None:
            raise refusal(f"it lacks {lacking}")
    if stored.kind != state.components.kind and not state.is_automatic:
        raise refusal("it is another family's")
    # A lifted network's mixture stores only its parameters, and keeps the rest as it is.
    restore(guide, state.prefix, stored, {} if stored.extras else state.extras(guide))
    record_of(guide).params.values.clear()  # The store has the model's parameters too.
    state.untrained = None
    with poutine.block(), torch.enable_grad():
        _show(guide)
        if model is not None:
            declare_model(model, model.bind())


def _is_trained(guide: AutoGuide) -> bool:
    state: GuideState = guide.state
    if state.untrained is None or record_of(guide).was_fitted:
        return True
    return bool(state.untrained.changed(state.components.learned()))
