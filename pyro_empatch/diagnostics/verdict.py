"""Whether a guide's draws can be trusted as the posterior's, and resampling them towards it."""

import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import seeded, shared_seed
from .._core.tensors import Data, Keywords
from .._program.calling import Model
from .._program.site import flatten, unflatten
from ..guide.components import Components
from ..guide.guide import EnsemblePatchGuide
from ..guide.whitened import WhitenedComponents
from ..posterior.gaussian import nearest_gaussian
from ..posterior.importance import importance
from ..prediction.batches import whole_data
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from ..prediction.request import check_num_samples
from ..sampling.running import constrained, run_chains

Verdict = Literal["good", "resample", "poor"]

_DRAWS = 8000
_LARGEST_K, _NEARLY_EQUAL = 0.7, 0.25
_CLEARLY_CLOSE, _FURTHEST = 0.06, 0.15
_CHAIN_ESS, _TELLING_ESS, _CHAIN_DRAWS = 1600, 400, 24_000
_MOST_CHECKED = 100
_ADVICE = {
    "good": "The draws are close to the posterior, unless it has a mode that the fit never found.",
    "resample": (
        "The draws are off for {}. Use sample(model, data, guide=guide), or here also "
        "to_arviz(..., resample=True)."
    ),
    "poor": "The draws are off for {}. Use sample(model, data, guide=guide).",
}
_UNCHECKED = "Short chains did not converge, so nothing vouches for the guide. Use sample."
_NOT_CONVERGED = "The fit has not converged. Leave epochs out; is the posterior proper?"
_IMPOSSIBLE = (
    "The model has no density at {:.0%} of the draws. Write its bounds as supports, or use sample."
)


@dataclass(frozen=True)
class Check:
    verdict: Verdict
    advice: str
    converged: bool
    pareto_k: float
    relative_ess: float
    shift: float
    doubtful: dict[str, float]


def check_posterior(
    fit: Fit, components: WhitenedComponents, batches: list[Arguments], count: int | None
) -> Check:
    """Each scalar's distance from the posterior, and the verdict on the worst.

    Importance weights measure it where they are nearly equal. Elsewhere they miss what no draw
    reaches, so chains are run.
    """
    with fit.log_joint(batches) as joint, seeded(shared_seed()):
        proposed = importance(joint, components.simulate, count or _DRAWS)
        k, ess, points = (
            proposed.pareto_k,
            proposed.relative_ess,
            _scalars(components, proposed.points),
        )
        equal = torch.full_like(proposed.weights, 1 / len(points))
        shifts = weighted = distances(points, equal, points, proposed.weights)
        even, problem = ess > 0.9 or (ess > 0.5 and k < 0.5), None
        if components.converged and not (even and shifts.max() <= _CLEARLY_CLOSE):
            run, problem = run_chains(joint, components, _CHAIN_ESS, None, _CHAIN_DRAWS, False)
            exact = _scalars(components, run.latents.flatten(0, 1))
            masses = torch.full((len(exact),), 1 / len(exact), dtype=exact.dtype)
            shifts, weighted = (
                distances(points, w, exact, masses) for w in (equal, proposed.weights)
            )
            # Fewer draws than were wanted still show a distance that is large.
            problem = problem if run.convergence.shortfall(_TELLING_ESS) > 1 else None
        shapes = {
            name: v.shape[1:] for name, v in constrained(components, proposed.points[:1]).items()
        }
    worst = {name: float(of_site.max()) for name, of_site in unflatten(shifts, shapes).items()}
    doubtful = {n: worst[n] for n in sorted(worst, key=lambda n: -worst[n]) if worst[n] > _FURTHEST}
    mended = k <= _LARGEST_K and weighted.max() <= _FURTHEST
    verdict: Verdict = "good" if not doubtful else "resample" if mended else "poor"
    named = ", ".join(f"{name!r} (by {gap:.2f})" for name, gap in list(doubtful.items())[:5])
    advice = _ADVICE[verdict].format(named)
    if not components.converged:
        verdict, advice = "poor", _NOT_CONVERGED
    elif proposed.impossible > 0.01:
        verdict, advice = "poor", _IMPOSSIBLE.format(proposed.impossible)
    elif problem is not None and verdict != "poor":
        verdict, advice = "poor", _UNCHECKED
    return Check(verdict, advice, components.converged, k, ess, max(worst.values()), doubtful)


def _scalars(components: WhitenedComponents, points: Tensor) -> Tensor:
    return flatten(constrained(components, points), len(points)).to("cpu", torch.float64)


def distances(
    first: Tensor, first_weights: Tensor, second: Tensor, second_weights: Tensor
) -> Tensor:
    """For each column, the mean gap between 200 quantiles of two sets of weighted draws.

    It is in the standard deviations of the second, and 0 for a constant.
    """
    levels = (torch.arange(200, dtype=first.dtype) + 0.5) / 200

    def quantiles(draws: Tensor, weights: Tensor) -> Tensor:
        ordered, order = draws.T.sort(1)
        places = torch.searchsorted(weights[order].cumsum(1), levels.repeat(len(ordered), 1))
        return ordered.gather(1, places.clamp_max(len(draws) - 1))

    gaps = (quantiles(first, first_weights) - quantiles(second, second_weights)).abs().mean(1)
    spread = (second_weights @ (second - second_weights @ second).square()).sqrt()
    return (gaps / spread).nan_to_num(math.inf).where(gaps > 0, 0)


def resampled(
    fit: Fit, batches: list[Arguments], kwargs: Keywords, count: int
) -> dict[str, Tensor]:
    """``count`` draws, picked by their smoothed importance weights from ten times as many."""
    if (components := fit.posterior) is None:
        raise TypeError("Importance resampling needs a guide from EnsemblePatchGuide.posterior.")
    with fit.log_joint(batches, kwargs) as joint:
        proposed = importance(joint, components.simulate, 10 * count)
    if proposed.pareto_k > _LARGEST_K and proposed.relative_ess < _NEARLY_EQUAL:
        warnings.warn(
            f"The importance weights are too uneven to resample by: k̂ is {proposed.pareto_k:.2f}, "
            f"and {proposed.relative_ess:.1%} of the draws count. Use sample.",
            stacklevel=4,
        )
    levels = (torch.randperm(count, device="cpu") + torch.rand((), device="cpu")) / count
    picks = torch.searchsorted(proposed.weights.cumsum(0)[:-1], levels.double())
    return constrained(components, proposed.points[picks])


@torch.no_grad()
def resample(
    model: Model, guide: EnsemblePatchGuide, data: Data = (), *, num_samples: int = 2000
) -> dict[str, Tensor]:
    """Draws of a posterior guide, corrected by Pareto-smoothed importance resampling.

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
