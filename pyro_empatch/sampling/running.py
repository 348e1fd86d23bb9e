"""``sample``: fit a guide, run chains from it, and judge them."""

import warnings
from collections.abc import Iterator, Mapping

import torch
from pyro.infer.autoguide import AutoGuide
from tqdm.auto import tqdm

from .._core.processes import Seed, seed_from, seeded, shared_seed
from .._core.tensors import Data, is_count
from .._program.calling import Model, placement_of
from .._program.site import unflatten
from ..guide.whitened import WhitenedComponents
from ..posterior.gaussian import GaussianFit, elbo_of, fit_mean_and_parameters, narrow
from ..posterior.joint import LogJoint
from ..posterior.mixture import Approximation
from ..prediction.batches import whole_data
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from ..training.posterior import fit_posterior
from .convergence import Convergence
from .forms import sampled_form
from .kernel import IndependenceProposal, Kernel
from .proposal import Proposal, private_posterior
from .result import Chains
from .sampler import MOST_DIVERGENT, Run, draw_until_converged, start_chains
from .warm_up import first_tuning, warm_up

MOST_DRAWS_KEPT = 10**6
_SEPARATE_R_HAT = 1.1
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
    draws. It warns if it has not converged. An interrupt returns the draws so far. Discrete latents
    with finitely many values are summed out, and then drawn given each draw and the data.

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
        is_fitted_here = proposal.is_ours and not proposal.components.is_whitened
        if is_fitted_here:
            fit_posterior(fit, data if not isinstance(data, Iterator) else batches, effort="rough")
        with proposal.log_joint() as joint:
            if not is_fitted_here:
                _warn_of_parameters(joint, proposal)
            joint, components = proposal.whiten(joint, "rough"), proposal.components
            run, problem = run_chains(joint, components, ess, num_chains, max_draws, progress)
        samples, stats = proposal.completed(run.latents), run.stats
        if (pooling := components.on_the_cpu()[0].pooling) is not None:
            stats["lp"] = stats["lp"] - pooling(run.coordinates)[1]
    if problem is not None:
        warnings.warn(problem, stacklevel=2)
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
    components: WhitenedComponents,
    ess: int,
    count: int | None,
    most: int,
    progress: bool,
) -> tuple[Run, str | None]:
    """Chains that have run from a guide, and why they have not converged if they have not."""
    whitening, means = components.on_the_cpu()
    potential, position = start_chains(joint, whitening, means, count)
    proposal = IndependenceProposal(potential, Approximation(whitening.affine, means))
    with tqdm(desc="Warming up", unit=" steps", disable=not progress) as bar:

        def report(measured: Convergence) -> None:
            bar.set_description("Sampling", refresh=False)
            r_hat, bulk = measured.r_hat.max(), measured.bulk.min()
            bar.set_postfix({"worst R-hat": f"{r_hat:.3f}", "least ESS": f"{bulk:.0f}"})

        kernel = Kernel(potential, proposal, bar.update)
        tuning, position = warm_up(kernel, first_tuning(whitening.affine), position)
        run = draw_until_converged(kernel, tuning, position, ess, most, report)
    return run, _problem(run, joint.shapes, ess)


def _problem(run: Run, shapes: Mapping[str, tuple[int, ...]], ess: int) -> str | None:
    measured, diverged = run.convergence, float(run.stats["diverging"].double().mean())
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
