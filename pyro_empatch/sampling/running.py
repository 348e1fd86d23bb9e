"""``sample``: fit a guide, run chains from it, and judge them."""

import warnings
from collections.abc import Iterator, Mapping

from pyro.infer.autoguide import AutoGuide
from torch import Tensor
from tqdm.auto import tqdm

from .._core.processes import Seed, seed_from, seeded, shared_seed
from .._core.tensors import Data, is_count
from .._family.site import unflatten
from .._family.whitened import WhitenedComponents
from .._program.calling import Model, placement_of
from .._program.joint import LogJoint
from ..guide.guide import EnsemblePatchGuide
from ..prediction.batches import whole_data
from ..prediction.kinds import resolve
from ..training.posterior import fit_posterior
from .convergence import Convergence, convergence
from .result import Chains
from .sampler import MOST_DIVERGENT, Sampler, shortfall

MOST_DRAWS_KEPT = 10**6


def sample(
    model: Model,
    data: Data = (),
    *,
    guide: EnsemblePatchGuide | None = None,
    ess: int = 1600,
    num_chains: int | None = None,
    max_draws: int = 100_000,
    seed: Seed | None = None,
    progress: bool = True,
) -> Chains:
    """Draws from the model's posterior, by Hamiltonian chains that start at a guide's draws.

    It tunes itself, and stops when every latent has an R-hat of at most 1.01 and ``ess`` effective
    draws. It warns if it has not converged. An interrupt returns the draws so far.

    :param data: the model's arguments, as for ``fit``.
    :param guide: a posterior guide. By default a rough one is fitted first.
    :param ess: the effective size of each latent's bulk. Below 1,000, R-hat may be 1.05.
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
        fit = resolve(model, EnsemblePatchGuide.posterior(model) if guide is None else guide)
        batches = whole_data(fit, data, None)
        if isinstance(fit.guide, EnsemblePatchGuide):
            fit.guide.state.set_up(fit.guide, placement_of(model)(batches[0]), {})
        if (components := fit.posterior) is None:
            raise TypeError("sample needs a guide from EnsemblePatchGuide.posterior, or none.")
        if not components.is_whitened:
            fit_posterior(fit, data if not isinstance(data, Iterator) else batches, effort="rough")
        with fit.program().log_joint(components, batches) as joint:
            sampler, problem = run_chains(joint, components, ess, num_chains, max_draws, progress)
            samples = constrained(components, sampler.latents())
    if problem is not None:
        warnings.warn(problem, stacklevel=2)
    return Chains(fit, batches[0], samples, sampler.stats(), problem)


def constrained(components: WhitenedComponents, points: Tensor) -> dict[str, Tensor]:
    """The latents at unconstrained ``points`` [..., D]."""
    free = components.unflatten(points.to(components.like))
    return {name: components.sites[name].constrain(value) for name, value in free.items()}


def run_chains(
    joint: LogJoint,
    components: WhitenedComponents,
    ess: int,
    count: int | None,
    most: int,
    progress: bool,
) -> tuple[Sampler, str | None]:
    """Chains that have run, and why they have not converged if they have not."""
    sampler, measured = Sampler(joint, components, count), list[tuple[int, Convergence]]()
    with tqdm(desc="Warming up", unit=" steps", disable=not progress) as bar:

        def report(found: Convergence) -> None:
            measured[:] = [(len(sampler.draws), found)]
            shown = {
                "worst R-hat": f"{found.r_hat.max():.3f}",
                "least ESS": f"{found.bulk.min():.0f}",
            }
            bar.set_description("Sampling", refresh=False)
            bar.set_postfix(shown)

        sampler.on_step = bar.update
        try:
            sampler.run(ess, most, report)
        except KeyboardInterrupt:
            if len(sampler.draws) < 4:
                raise
    if not measured or measured[0][0] != len(sampler.draws):
        measured = [(0, convergence(sampler.latents()))]
    return sampler, _problem(sampler, measured[0][1], joint.shapes, ess)


def _problem(
    sampler: Sampler, measured: Convergence, shapes: Mapping[str, tuple[int, ...]], ess: int
) -> str | None:
    diverged = float(sampler.stats()["diverging"].double().mean())
    if shortfall(measured, ess) > 1:
        sizes = unflatten(measured.bulk.minimum(2 * measured.tail), shapes)
        name = min(sizes, key=lambda name: sizes[name].min())
        apart = " If chains stay in separate modes, their masses are unknown." * bool(
            measured.r_hat.max() > 1.1
        )
        return (
            f"The chains have not converged: the worst R-hat is {measured.r_hat.max():.3f}, and "
            f"{name!r} has {sizes[name].min():.0f} effective draws of the {ess:,} wanted.{apart} "
            "Raise max_draws, or reparameterise the model."
        )
    if diverged > MOST_DIVERGENT:
        return (
            f"The chains have not converged for certain: {diverged:.1%} of their trajectories "
            "diverged, so a narrow part of the posterior may be missing. Reparameterise the model."
        )
    return None
