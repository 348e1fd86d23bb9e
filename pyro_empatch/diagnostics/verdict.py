"""Whether a guide's draws can be trusted as the posterior's, and resampling them towards it."""

import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import seeded, shared_seed
from .._core.tensors import Data, Keywords
from .._program.arguments import Model
from .._program.site import flatten, unflatten
from ..guide.components import Components
from ..posterior.gaussian import nearest_gaussian
from ..posterior.importance import affordable_draws, importance
from ..posterior.joint import LogJoint
from ..prediction.batches import whole_data
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from ..prediction.request import check_num_samples
from ..sampling.proposal import Proposal
from ..sampling.running import run_chains
from ..sampling.start import ChainStart

Verdict = Literal["good", "resample", "poor"]

ERRORS = ("mean", "sd", "posterior_mean", "posterior_sd", "centre", "width", "shift")
"""A scalar's moments under the guide and the posterior, and how far the first are off."""
_DRAWS = 8000
_LARGEST_K, _NEARLY_EQUAL = 0.7, 0.25
_CLEARLY_CLOSE, _FURTHEST = 0.06, 0.15
_CHAIN_ESS, _TELLING_ESS, _CHAIN_DRAWS = 1600, 400, 24_000
_MOST_CHECKED = 100
_ADVICE = {
    "good": "The draws are close to the posterior.",
    "resample": (
        "The draws are off for {}. Use sample(model, data, guide=guide), or here also "
        "to_arviz(..., resample=True)."
    ),
    "poor": "The draws are off for {}. Use sample(model, data, guide=guide).",
}
_UNCHECKED = "Short chains did not converge, so nothing vouches for the guide. Use sample."
_ROUGH = "Short chains did not converge either, so these distances are rough."
_NOT_CONVERGED = "The fit has not converged. Leave epochs out; is the posterior proper?"
_IMPOSSIBLE = (
    "The model has no density at {:.0%} of the draws. Write its bounds as supports, or use sample."
)


class WeightedDraws(NamedTuple):
    """Every constrained scalar's ``values`` [n, D], with ``weights`` [n] that sum to 1."""

    values: Tensor
    weights: Tensor

    @classmethod
    def of(cls, proposal: Proposal, points: Tensor, weights: Tensor | None = None) -> Self:
        values = flatten(proposal.constrained(points), len(points)).to("cpu", torch.float64)
        equal = torch.full_like(values[:, 0], 1 / len(values))
        return cls(values, equal if weights is None else weights)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The means and the standard deviations."""
        mean = self.weights @ self.values
        return mean, (self.weights @ (self.values - mean).square()).sqrt()


class Reference(NamedTuple):
    """Exact ``draws`` from chains, any ``problem`` with them, and any ``caveat`` on the modes."""

    draws: WeightedDraws
    problem: str | None
    caveat: str | None


@dataclass(frozen=True)
class Check:
    """The verdict on a guide. ``errors`` [7, D] are the ``ERRORS``, for sites of ``shapes``."""

    verdict: Verdict
    advice: str
    converged: bool | None
    pareto_k: float
    relative_ess: float
    doubtful: dict[str, float]
    errors: Tensor
    shapes: Mapping[str, tuple[int, ...]]
    reference: Reference | None


def check_posterior(
    proposal: Proposal, count: int | None, reference: Reference | None = None
) -> Check:
    """Each scalar's distance from the posterior, and the verdict on the worst.

    Importance weights measure it where they are nearly equal. Elsewhere they miss what no draw
    reaches, so chains are run, unless a ``reference`` has been already.
    """
    converged = proposal.components.converged if proposal.is_ours else None
    with proposal.log_joint() as joint, seeded(shared_seed()):
        points, log_q = proposal.draw(affordable_draws(joint, count or _DRAWS))
        drawn = weighted = WeightedDraws.of(proposal, points)
        k, ess, impossible = math.nan, math.nan, 0.0
        if log_q is not None:
            weighing = importance(joint, points, log_q)
            k, ess, impossible = weighing.pareto_k, weighing.relative_ess, weighing.impossible
            weighted = WeightedDraws.of(proposal, weighing.points, weighing.weights)
        is_even = ess > 0.9 or (ess > 0.5 and k < 0.5)
        is_close = is_even and distances(drawn, weighted).max() <= _CLEARLY_CLOSE
        if reference is None and converged is not False:
            joint, start = proposal.start(joint, "rough")
            if not (is_close and _is_all_there(start, points)):
                reference = _run_reference(proposal, joint, start)
        shapes = {k: tuple(v.shape[1:]) for k, v in proposal.constrained(points[:1]).items()}
    exact = weighted if reference is None else reference.draws
    errors = _errors(drawn, exact)
    worst = {name: float(of_site.max()) for name, of_site in unflatten(errors[-1], shapes).items()}
    doubtful = {n: worst[n] for n in sorted(worst, key=lambda n: -worst[n]) if worst[n] > _FURTHEST}
    mended = k <= _LARGEST_K and distances(weighted, exact).max() <= _FURTHEST
    verdict: Verdict = "good" if not doubtful else "resample" if mended else "poor"
    named = ", ".join(f"{name!r} (by {gap:.2f})" for name, gap in list(doubtful.items())[:5])
    advice = _ADVICE[verdict].format(named)
    if converged is False:
        verdict, advice = "poor", _NOT_CONVERGED
    elif impossible > 0.01:
        verdict, advice = "poor", _IMPOSSIBLE.format(impossible)
    elif reference is not None and reference.problem is not None:
        verdict, advice = "poor", _UNCHECKED if verdict != "poor" else f"{advice} {_ROUGH}"
    if reference is not None and reference.caveat is not None:
        advice = f"{advice} {reference.caveat}"
    return Check(verdict, advice, converged, k, ess, doubtful, errors, shapes, reference)


def _is_all_there(start: ChainStart, points: Tensor) -> bool:
    """Whether there is one mode, and the ``points`` lie in it. Their weights cannot tell."""
    modes = start.modes
    is_one = modes.is_complete and len(modes.fits) == 1
    return is_one and bool(modes.fits[0].gaussian.covers(points.median(0).values[None]))


def _run_reference(proposal: Proposal, joint: LogJoint, start: ChainStart) -> Reference:
    run, problem = run_chains(joint, start, _CHAIN_ESS, None, _CHAIN_DRAWS, False)
    # Fewer draws than were wanted still show a distance that is large.
    if start.modes.is_complete and run.convergence.shortfall(_TELLING_ESS) <= 1:
        problem = None
    return Reference(
        WeightedDraws.of(proposal, run.latents.flatten(0, 1)), problem, start.modes.caveat
    )


def _errors(drawn: WeightedDraws, exact: WeightedDraws) -> Tensor:
    """The ``ERRORS`` of each scalar. One that both hold constant has none."""
    (mean, sd), (true_mean, true_sd) = drawn.moments(), exact.moments()
    is_constant = (exact.values == drawn.values[0]).all(0) & (drawn.values == drawn.values[0]).all(
        0
    )
    centre = ((mean - true_mean) / true_sd).masked_fill(is_constant, 0)
    width = (sd / true_sd).masked_fill(is_constant, 1)
    return torch.stack([mean, sd, true_mean, true_sd, centre, width, distances(drawn, exact)])


def distances(first: WeightedDraws, second: WeightedDraws) -> Tensor:
    """For each column, the mean gap between 200 quantiles of two sets of weighted draws.

    It is in the standard deviations of the second, and 0 for a constant.
    """
    levels = (torch.arange(200, dtype=first.values.dtype) + 0.5) / 200

    def quantiles(draws: Tensor, weights: Tensor) -> Tensor:
        ordered, order = draws.T.sort(1)
        places = torch.searchsorted(weights[order].cumsum(1), levels.repeat(len(ordered), 1))
        return ordered.gather(1, places.clamp_max(len(draws) - 1))

    gaps = (quantiles(*first) - quantiles(*second)).abs().mean(1)
    return (gaps / second.moments()[1]).nan_to_num(math.inf).where(gaps > 0, 0)


def resampled(
    fit: Fit, batches: list[Arguments], kwargs: Keywords, count: int
) -> dict[str, Tensor]:
    """``count`` draws, picked by their smoothed importance weights from ten times as many."""
    proposal = Proposal(fit, batches, kwargs)
    with proposal.log_joint() as joint:
        points, log_q = proposal.draw(affordable_draws(joint, 10 * count))
        if log_q is None:
            raise TypeError(
                "Importance resampling needs a guide with a density of its own, such as "
                "EnsemblePatchGuide.posterior or AutoNormal."
            )
        proposed = importance(joint, points, log_q)
    if proposed.pareto_k > _LARGEST_K and proposed.relative_ess < _NEARLY_EQUAL:
        warnings.warn(
            f"The importance weights are too uneven to resample by: k̂ is {proposed.pareto_k:.2f}, "
            f"and {proposed.relative_ess:.1%} of the draws count. Use sample.",
            stacklevel=4,
        )
    levels = (torch.randperm(count, device="cpu") + torch.rand((), device="cpu")) / count
    picks = torch.searchsorted(proposed.weights.cumsum(0)[:-1], levels.double())
    return proposal.constrained(proposed.points[picks])


@torch.no_grad()
def resample(
    model: Model, guide: Model, data: Data = (), *, num_samples: int = 2000
) -> dict[str, Tensor]:
    """A guide's draws, corrected by Pareto-smoothed importance resampling.

    ``data`` are those of the fit. The result serves as a guide in ``predict`` and ``compare``.
    """
    fit = resolve(model, guide)
    check_num_samples(num_samples)
    return resampled(fit, whole_data(fit, data, None), {}, num_samples)


def misplaced(fit: Fit, components: Components, batches: list[Arguments]) -> str | None:
    """A latent of a small model whose components all lie away from the nearest posterior mass."""
    means = {
        name: site_means.detach().to("cpu", torch.float64)
        for name, site_means in components.means().items()
    }
    if sum(site_means[0].numel() for site_means in means.values()) > _MOST_CHECKED:
        return None
    # A model whose density cannot be had on its own terms is not checked.
    with (
        suppress(ValueError, NotImplementedError),
        fit.log_joint(batches) as joint,
    ):
        fitted = nearest_gaussian(joint)
        low, high = (
            flatten({k: end(site_means, 0) for k, site_means in means.items()}, 1)[0]
            for end in (torch.amin, torch.amax)
        )
        loc = fitted.gaussian.loc
        gaps = unflatten(
            torch.maximum(low - loc, loc - high) / fitted.gaussian.deviations(), joint.shapes
        )
        name = max(gaps, key=lambda name: gaps[name].max())
        if fitted.converged and (gap := gaps[name].max()) > 2:
            return (
                f"Every component of {name!r} is {gap:.3g} or more standard deviations from the "
                "posterior's mean: training has not converged, or the mode is far from the mass. "
                "Fit EnsemblePatchGuide.posterior(model) instead."
            )
    return None
