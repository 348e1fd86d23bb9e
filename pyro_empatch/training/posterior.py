"""Solve for a posterior guide, on all the data at once."""

import math
import warnings
from collections.abc import Iterator
from functools import partial

import torch

from .._core.batches import open_batches
from .._core.processes import join_processes, randomness_kept, seeded, shared_seed
from .._core.tensors import Data, lengths_in
from .._program.calling import placement_of, with_targets
from ..guide.declaring import declare_guide
from ..guide.guide import EnsemblePatchGuide
from ..guide.inspection import inspect_model
from ..guide.setting_up import set_up_guide
from ..guide.start import start_value
from ..network.lifted import is_customised
from ..network.store import claim_entries
from ..posterior.solve import Effort, Solution, solve
from ..prediction.batches import whole_data
from ..prediction.fit import Fit
from .holdout import check_num_data
from .options import History


def set_up(fit: Fit, data: Data, batch_size: int | None) -> None:
    """Show the guide its model's latents, from which it may decide to be a posterior."""
    if fit.guide.prototype_trace is None:
        with fit.columns.unless_refused(), randomness_kept(getattr(data, "generator", None)):
            arrange = with_targets(fit.model, fit.columns, learn=True)
            if not isinstance(data, Iterator):
                args = placement_of(fit.model)(open_batches(data, arrange, batch_size).first().args)
                set_up_guide(fit.guide, args, {})


def fit_posterior(
    fit: Fit,
    data: Data,
    steps: int | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
) -> History:
    """Fit a posterior guide, and warn of what is in doubt. ``steps`` limits each stage's."""
    if is_customised(fit.guide, EnsemblePatchGuide):
        warnings.warn(
            "fit never calls a posterior guide, so its own forward and hooks act only under SVI.",
            stacklevel=3,
        )
    solution, num_rows = solve_posterior(fit, data, steps, batch_size, distributed)
    if not (converged := bool(solution.whitening.converged)):
        cause = "Leave epochs out" if steps else "Check that the posterior is proper, or use sample"
        warnings.warn(
            f"The posterior's fit has not converged, so do not trust it yet. {cause}.", stacklevel=3
        )
    elif solution.modes is not None and solution.modes.caveat is not None:
        warnings.warn(solution.modes.caveat, stacklevel=3)
    return History(
        loss=[-stage.elbo / num_rows for stage in solution.stages],
        nll=[-stage.data_term / num_rows for stage in solution.stages],
        lr=[math.nan] * len(solution.stages),
        converged=converged,
    )


def solve_posterior(
    fit: Fit,
    data: Data,
    steps: int | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
    effort: Effort = "full",
) -> tuple[Solution, int]:
    """The solution that the guide has taken, and the number of rows."""
    components, place, state = fit.posterior, placement_of(fit.model), fit.guide.state
    assert components is not None
    with fit.columns.unless_refused():
        fit.columns.learn(data)
        batches = whole_data(fit, data, batch_size)
        num_rows = sum(max(lengths_in(args)[-1:], default=1) for args in batches)
        if fit.lifted is not None:
            check_num_data(fit.lifted, num_rows)
        seed = shared_seed(join_processes(distributed, place.device))
        set_up_guide(fit.guide, place(batches[0]), {})
        with torch.no_grad():  # A guide that only starts chains has no place in Pyro's store.
            declare_guide(fit.guide)
        if fit.module is None:
            fit.record.params.take(state.param_names)
        with fit.log_joint(batches) as joint:
            if fit.lifted is not None:  # Only now that the data have been accepted.
                fit.lifted.forget_calibration()
            count = components.mixture.num_components
            solution = solve(joint, count, seed, steps=steps, effort=effort)
            components.take(solution)
    if fit.module is not None:
        claim_entries(fit.module)
    fit.write_mean()
    if fit.lifted is not None:
        fit.lifted.net.eval()
    else:
        with torch.no_grad(), seeded(0):
            first = partial(start_value, None)
            fit.record.rows = inspect_model(
                fit.model, first, place(batches[0]), {}, components.keys
            ).rows
    with torch.set_grad_enabled(effort == "full"):
        declare_guide(fit.guide)
    fit.mark_fitted()
    return solution, num_rows
