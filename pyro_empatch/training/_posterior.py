"""``fit`` for a posterior guide, which needs no rate and stops by itself."""

import math
import warnings

import torch

from .._data import Data, join_processes, lengths_in, seeded, shared_seed
from .._family import WhitenedComponents
from .._fits import Fit, Provenance, mark_fitted, remember, whole_data
from .._guide import EnsemblePatchGuide, state_of
from .._model import claim_entries, is_customised, params_of, placement_of
from .._posterior import log_joint, solve
from ._elbo import trace_once
from ._history import History
from ._options import Options
from ._steps import check_num_data

_USED = ("epochs", "batch_size", "distributed", "progress")


def fit_posterior(
    fit: Fit, components: WhitenedComponents, data: Data, options: Options, given: list[str]
) -> History:
    """``given`` names the options that are not at their defaults."""
    if unused := [name for name in given if name not in _USED]:
        raise ValueError(
            f"A posterior guide is fitted on all the data until it converges, so it takes no "
            f"{' or '.join(unused)}. Leave that out, or refine the guide with SVI afterwards."
        )
    if is_customised(fit.guide, EnsemblePatchGuide):
        warnings.warn(
            "fit never calls a posterior guide, so its own forward and hooks act only under SVI.",
            stacklevel=3,
        )
    fit.columns.learn(data)
    batches = whole_data(fit, data, options.batch_size)
    num_rows = sum(max(lengths_in(args)[-1:], default=1) for args in batches)
    if fit.lifted is not None:
        check_num_data(fit.lifted, num_rows)
    seed = shared_seed(join_processes(options.distributed, placement_of(fit.model).device))
    state_of(fit.guide).set_up(fit.guide, placement_of(fit.model)(batches[0]), {})
    state_of(fit.guide).declare(fit.guide)
    if fit.module is None:
        params_of(fit.guide).take(state_of(fit.guide).param_names)
    with log_joint(fit.model, components, batches) as joint:
        if fit.lifted is not None:  # Only now that the data have been accepted.
            fit.lifted.likelihood.cool()
        stages = solve(joint, components, seed, steps=options.epochs)
    if fit.module is not None:
        claim_entries(fit.module)
    fit.write_mean()
    if fit.lifted is not None:
        fit.lifted.net.eval()
    mark_fitted(fit.model, fit.guide)
    if fit.lifted is None:
        args, provenance = placement_of(fit.model)(batches[0]), Provenance()
        with torch.no_grad(), seeded(0):
            provenance.note_local_latents(trace_once(fit.model, fit.guide, args).model, args)
        remember(fit.guide, provenance)
    if not components.converged:
        cause = (
            "Leave epochs out"
            if options.epochs
            else "Check that the posterior is proper and smooth, or use NUTS"
        )
        warnings.warn(
            f"The posterior's fit has not converged, so do not trust it yet. {cause}.", stacklevel=3
        )
    return History(
        loss=[-stage.elbo / num_rows for stage in stages],
        nll=[-stage.data_term / num_rows for stage in stages],
        lr=[math.nan] * len(stages),
        converged=components.converged,
    )
