"""``sample``: fit a guide, run chains from it, and judge them."""

import warnings
from collections.abc import Iterator, Mapping

import torch
from pyro.infer.autoguide import AutoGuide
from tqdm.auto import tqdm

from .._core.processes import Seed, seed_from, seeded, shared_seed
from .._core.tensors import Data, is_count, lengths_in, require_memory
from .._program.arguments import Model
from .._program.calling import placement_of
from .._program.site import unflatten
from ..posterior.gaussian import GaussianFit, elbo_of, fit_mean_and_parameters, narrow
from ..posterior.joint import LogJoint
from ..prediction.batches import whole_data
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from ..training.posterior import solve_posterior
from .convergence import Convergence
from .coordinates import chain_start
from .forms import sampled_form
from .kernel import IndependenceProposal, Kernel
from .proposal import Proposal, private_posterior
from .result import Chains
from .sampler import MOST_DIVERGENT, Run, draw_until_converged, share_diverged, start_chains
from .start import ChainStart
from .warm_up import first_tuning, warm_up

MOST_DRAWS_KEPT, _BYTES_A_SCALAR = 10**6, 64
"""A chain's step holds about so many bytes for each latent scalar and each row."""
_SEPARATE_R_HAT, _MOST_UNVISITED, _EXPECTED_VISITS = 1.1, 0.01, 20
_PARAMETER_DRAWS, _PARAMETER_STEPS, _PARAMETER_SLACK = 32, 20, 3.0


def sample(
    model: Model,
    data: Data = (),
    *,
    guide: Source | None = None,
    ess: int = 1600,
    num_chains: int | None = None,
    max_draws: int = 100_000,
    seed: Seed | None = None,
    progress: bool = True,
) -> Chains:
    """Draws from the model's posterior, by Hamiltonian chains that start at a guide's draws.

    It tunes itself, and stops when every latent has an R-hat of at most 1.01 and ``ess`` effective
    draws. It looks for all the modes first, and warns if it has not converged or cannot weigh them,
    and if they are relabellings of each other. An interrupt returns the draws so far. Discrete
    latents with finitely many values are summed out, and then drawn given each draw and the data.

    :param data: the model's arguments, as for ``fit``.
    :param guide: where to start: a posterior guide, or any other continuous guide of the model,
        such as a trained ``AutoNormal``. By default a rough posterior guide is fitted first.
    :param ess: each latent's bulk-ESS. Its tail-ESS has to be half of that. Below 1,000, R-hat may
        be 1.05.
    :param num_chains: by default 16, or 4 for a model that is large or that ``vmap`` cannot run.
    :param max_draws: the most draws to keep, over all chains; fewer where trajectories are long.
    :param seed: a number or a ``torch.Generator``. By default it comes from torch's generator.
    """
    for name, value in {"ess": ess, "num_chains": num_chains or 2, "max_draws": max_draws}.items():
        if not is_count(value) or not 2 <= value <= MOST_DRAWS_KEPT:
            raise ValueError(
                f"{name} must be a whole number from 2 to {MOST_DRAWS_KEPT:,}, not {value!r}."
            )
    if isinstance(data, AutoGuide):
        raise TypeError("The second argument is the data. Pass the guide as guide=.")
    with seeded(shared_seed() if seed is None else seed_from(seed)):
        fit, form = resolve(model, {} if guide is None else guide), None
        batches = whole_data(fit, data, None)
        if guide is None:
            form = sampled_form(model, placement_of(model)(batches[0]), {})
            fit = resolve(form.model, private_posterior(form.model))
        proposal = Proposal(fit, batches, form=form)
        solution = None
        if proposal.is_ours and not proposal.components.is_whitened:
            given = batches if isinstance(data, Iterator) else data
            solution, _ = solve_posterior(fit, given, effort="rough")
        with proposal.log_joint() as joint:
            scalars = len(joint.start) + max(lengths_in(batches), default=0)
            require_memory(
                _BYTES_A_SCALAR * (num_chains or 0) * scalars,
                f"A step of {num_chains} chains",
                "Lower num_chains.",
            )
            if solution is None:
                _warn_of_parameters(joint, proposal)
                joint, start = proposal.start(joint, "rough")
            else:
                start = chain_start(joint, solution)
            run, problem = run_chains(joint, start, ess, num_chains, max_draws, progress)
        samples, stats = proposal.completed(run.latents), run.stats
        if start.transport is not None:
            stats["lp"] = stats["lp"] - start.transport(run.coordinates)[1]
    if (caveat := problem or start.modes.caveat) is not None:
        warnings.warn(caveat, stacklevel=2)
    return Chains(model, proposal, batches[0], samples, stats, problem)


def _warn_of_parameters(joint: LogJoint, proposal: Proposal) -> None:
    """Warn if the model's point parameters, which chains hold fixed, do not suit the data."""
    if not joint.parameters:
        return
    points = proposal.draw(_PARAMETER_DRAWS)[0].nan_to_num(0, 0, 0)
    kept, held = joint.get_params(), narrow(points.mean(0), points.std(0) + 1e-12)
    draws = held.invert(points)
    before = GaussianFit(held, elbo_of(held, joint(points, grad=False).log_prob), False)
    with torch.no_grad():
        free = fit_mean_and_parameters(joint, joint, before, draws, _PARAMETER_STEPS)
        joint.set_params(kept)
        fixed = joint.with_parameters_held()
        gain = (
            free.elbo - fit_mean_and_parameters(fixed, fixed, before, draws, _PARAMETER_STEPS).elbo
        )
    if gain > _PARAMETER_SLACK + len(kept) / 2:
        warnings.warn(
            f"The chains hold the model's pyro.param values as they are, and others would gain "
            f"{gain:.0f} nats. Was the guide fitted to other data? Leave guide= out to fit them.",
            stacklevel=3,
        )


def run_chains(
    joint: LogJoint,
    start: ChainStart,
    ess: int,
    count: int | None,
    most: int,
    progress: bool,
) -> tuple[Run, str | None]:
    """Chains that have run from a guide, and why they have not converged if they have not."""
    potential, position = start_chains(joint, start, count)
    proposal = IndependenceProposal(potential, start)
    with tqdm(desc="Warming up", unit=" steps", disable=not progress) as bar:

        def report(measured: Convergence) -> None:
            bar.set_description("Sampling", refresh=False)
            r_hat, bulk = measured.r_hat.max(), measured.bulk.min()
            bar.set_postfix({"worst R-hat": f"{r_hat:.3f}", "least ESS": f"{bulk:.0f}"})

        kernel = Kernel(potential, proposal, bar.update)
        tuning, position = warm_up(kernel, first_tuning(start.affine), position)
        run = draw_until_converged(kernel, tuning, position, ess, most, report)
    if not start.modes.is_complete:
        return run, f"The chains have not converged. {start.modes.caveat}"
    if (problem := _problem(run, joint.shapes, ess) or _unvisited(run, start)) is None:
        return run, None
    return run, f"{problem} {start.modes.caveat or ''}".strip()


def _unvisited(run: Run, start: ChainStart) -> str | None:
    """What to say if modes that no chain has been in hold some of the mass. R-hat cannot tell."""
    if not start.has_modes:
        return None
    u = start.affine.invert(run.coordinates.flatten(0, 1))
    visits = start.log_terms(u).argmax(1).bincount(minlength=len(start.weights))
    # A mode may be too small for so few draws to show.
    missed = float(start.weights[(visits == 0) & (start.weights * len(u) > _EXPECTED_VISITS)].sum())
    if missed < _MOST_UNVISITED:
        return None
    return (
        f"The chains have not converged: they never reached modes with about {missed:.0%} of the "
        "mass. Raise max_draws, or reparameterise the model."
    )


def _problem(run: Run, shapes: Mapping[str, tuple[int, ...]], ess: int) -> str | None:
    measured, diverged = run.convergence, share_diverged(run.transitions)
    if measured.shortfall(ess) > 1:
        sizes = unflatten(measured.effective_size, shapes)
        name, r_hat = min(sizes, key=lambda name: sizes[name].min()), measured.r_hat.max()
        modes = " If chains stay in separate modes, their masses are unknown."
        return (
            f"The chains have not converged: the worst R-hat is {r_hat:.3f}, and {name!r} has "
            f"{sizes[name].min():.0f} effective draws of the {ess:,} wanted."
            f"{modes if r_hat > _SEPARATE_R_HAT else ''} Raise max_draws, or reparameterise the "
            "model."
        )
    if diverged > MOST_DIVERGENT:
        return (
            f"The chains have not converged for certain: {diverged:.1%} of their trajectories "
            "diverged, so a narrow part of the posterior may be missing. Reparameterise the model."
        )
    return None
