"""Run a guide's model once, to choose the family and find the latents, and ready it for a step."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from .._core.batches import Arguments
from .._core.foreign import set_prototype
from .._core.processes import GLOBAL_STATE, seeded
from .._core.tensors import Keywords, tensors_in
from .._program.arguments import Model
from .._program.calling import lifted_in
from .._program.direct import program_of
from .._program.record import record_of
from .._program.site import Site
from ..network.gains import split_factor
from .components import Components, factor_site
from .declaring import declare_guide, heed_the_store, take_stored
from .family import is_network
from .inspection import (
    IMPUTED,
    Inspection,
    MissingDataError,
    describe,
    inspect_model,
    unused_entries,
    with_fitted_plates,
    with_its_data,
)
from .start import Start, check_init_names, prior_scales, size_of, start_value
from .state import GuideState
from .stored import fit_to_restore, stored_guides

_MOST_LATENTS = 100_000


def prepare(guide: AutoGuide, args: Arguments, kwargs: Keywords) -> Components:
    """The components, ready for a step."""
    state: GuideState = guide.state
    is_scored = poutine.get_mask() is not False
    set_up_guide(guide, args, kwargs, only_reads=not is_scored)
    heed_the_store(guide)
    components = state.components
    if is_scored and components.needs_start:
        with torch.no_grad():
            start = partial(start_value, None)
            inspection = inspect_model(guide.model, start, args, kwargs, components.keys)
            whole = with_its_data(guide.model, start, components.keys, args, kwargs)
        if inspection.complete:
            components.find_start(None if whole is None else program_of(whole), args, kwargs)
            state.note_untrained()
    components.advance()
    declare_guide(guide)
    return components


def set_up_guide(
    guide: AutoGuide, args: Arguments, kwargs: Keywords, *, only_reads: bool = False
) -> None:
    """Run the model once to find its latents, unless that has been done.

    :param only_reads: the call predicts or summarises, and is no step of training.
    """
    state: GuideState = guide.state
    with GLOBAL_STATE:
        if state.is_set_up(guide):
            return
        with torch.inference_mode(False), torch.no_grad():
            inspection = _inspect(guide, args, kwargs)
            state.is_automatic = state.is_automatic and not is_network(
                guide.model, inspection, args, kwargs
            )
            if state.is_automatic and not state.components.keys:
                state.become(guide, True, state.chosen_count)
            stored = None
            if state.heeds_store and not state.components.keys and lifted_in(guide.model) is None:
                reads = only_reads or not inspection.complete
                family = state.components.kind if reads else None
                stored = fit_to_restore(inspection.nodes, state.prefix, reading=family)
            if stored is not None and stored.is_posterior:  # Its plates may have other sizes.
                take_stored(guide, stored)
                stored = None
            _describe(guide, inspection, args, kwargs)
            if stored is not None:
                take_stored(guide, stored)


def _inspect(guide: AutoGuide, args: Arguments, kwargs: Keywords) -> Inspection:
    state: GuideState = guide.state
    init = state.start.init_loc_fn
    run = partial(inspect_model, guide.model, partial(start_value, init), args, kwargs)
    try:
        inspection = run(state.components.keys or None)
    except MissingDataError:  # A stored fit may know the latents.
        runs = ((run(stored.means), stored.means.keys()) for stored in stored_guides())
        if len(fitting := [seen for seen, names in runs if seen.nodes.keys() == names]) != 1:
            raise
        (inspection,) = fitting
    if not inspection.nodes:
        raise ValueError("The model has no latent sample site for the guide to fit.")
    check_init_names(init, inspection.names)
    return inspection


def _describe(guide: AutoGuide, inspection: Inspection, args: Arguments, kwargs: Keywords) -> None:
    """Give the components their sites, and their first means unless those were loaded."""
    state: GuideState = guide.state
    components, is_loaded = state.components, bool(state.components.keys)
    if components.learns_covariance:
        _check_size(inspection)
        inspection = _in_double(guide.model, inspection, args, kwargs) or inspection
    nodes, points = inspection.nodes, components.mixture.sigma == 0
    if is_loaded and (args or kwargs):  # The data may decide how many groups there are.
        nodes = with_fitted_plates(nodes, components.learned(), points)
    sites = {name: describe(node, points) for name, node in nodes.items()}
    if components.learns_covariance and nodes is inspection.nodes:
        unused = unused_entries(guide.model, nodes, args, kwargs)
        sites |= {name: replace(sites[name], unused=mask) for name, mask in unused.items()}
    with seeded(0):
        state.prior_scales = prior_scales(sites, nodes)
    if not is_loaded:
        state.start.fill(components, guide.model, sites, nodes)
    unseen = {name: m.shape[1:] for name, m in components.learned().items() if name not in sites}
    sites |= {
        name: factor_site(name, shape) for name, shape in unseen.items() if split_factor(name)
    }
    # This run has no use for imputed values, and a later one with observations will describe them.
    absent = {name: shape for name, shape in unseen.items() if name.endswith(IMPUTED)}
    sites |= {name: Site(name, shape, event_dim=len(shape)) for name, shape in absent.items()}
    state.lacks_sites = bool(absent)
    _check_loaded(components.learned(), sites)
    components.describe({name: sites[name] for name in components.keys})
    state.real_supports = not absent and all(site.transform is None for site in sites.values())
    state.param_names, state.loose_buffers = inspection.param_names, inspection.loose_buffers
    state.start, state.given_plates = Start(), inspection.given_plates
    if not is_loaded:
        state.note_untrained()
        if lifted_in(guide.model) is None:
            record_of(guide).rows = inspection.rows
    state.restore_params(guide)
    set_prototype(guide, nodes)


def _check_size(inspection: Inspection) -> None:
    size = sum(size_of(describe(node)) for node in inspection.nodes.values())
    if size > _MOST_LATENTS:
        raise ValueError(
            f"The model has {size:,} latent scalars, and a posterior takes at most "
            f"{_MOST_LATENTS:,}. Give the local ones to another guide in an AutoGuideList, or "
            f"pass sigma= for a fixed scale."
        )


def _in_double(
    model: Model, inspection: Inspection, args: Arguments, kwargs: Keywords
) -> Inspection | None:
    """The run with its latents in double precision, if all the data are and the model allows it."""
    kinds = {t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()}
    if kinds == {torch.float64} and not inspection.in_modules:
        with suppress(RuntimeError, KeyError):
            return inspect_model(
                model,
                lambda n: inspection.nodes[n["name"]]["value"].double(),
                args,
                kwargs,
                inspection.nodes,
            )
    return None


def _check_loaded(means: Mapping[str, Tensor], sites: Mapping[str, Site]) -> None:
    for name in means.keys() | sites.keys():
        saved = tuple(means[name].shape[1:]) if name in means else "nothing"
        wanted = sites[name].shape if name in sites else "nothing"
        if saved != wanted:
            raise ValueError(
                f"The loaded state does not fit the model: for the site {name!r} it holds "
                f"{saved}, and the model needs {wanted}. Load it into the model it came from."
            )
