"""Whether a guide's draws can be trusted as the posterior's, and resampling them towards it."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import shared_seed
from .._core.tensors import Data, is_count
from .._family.components import Components
from .._family.site import flatten, unflatten
from .._family.whitening import WhitenedComponents
from .._program.calling import Model
from ..guide.guide import EnsemblePatchGuide
from ..guide.posterior.gaussian import nearest_gaussian
from ..guide.posterior.importance import Importance, importance
from ..prediction.batches import whole_data
from ..prediction.fit import Fit
from ..prediction.kinds import resolve

Verdict = Literal["good", "resample", "poor"]

_DRAWS, _MOST_SCALARS = 8000, 2**24
_LARGEST_K, _LARGEST_SHIFT = 0.7, 0.06
_FEWEST_EFFECTIVE, _NEARLY_EQUAL = 400, 0.25
_MOST_CHECKED = 100
_ADVICE = {
    "good": "The draws are close to the posterior, unless it has a mode that the fit never found.",
    "resample": (
        "The draws are off. to_arviz(..., resample=True) moves them towards the posterior, but "
        "cannot restore a tail that no draw reaches: if tails matter, use NUTS."
    ),
    "poor": (
        "The importance weights are too uneven to vouch for this posterior or to correct it, and "
        "its tails may be too light. Reparameterise the model, or check it against NUTS."
    ),
}
_NOT_CONVERGED = "The fit has not converged. Leave epochs out; is the posterior proper?"
_IMPOSSIBLE = "The model has no density at {:.0%} of the draws. Write its bounds as supports."


@dataclass(frozen=True)
class Check:
    verdict: Verdict
    advice: str
    converged: bool
    pareto_k: float
    relative_ess: float
    shift: float


def check_posterior(
    fit: Fit, components: WhitenedComponents, batches: list[Arguments], count: int | None
) -> Check:
    found = weigh(fit, components, batches, {}, count or _DRAWS)
    k, ess, shift = found.pareto_k, found.relative_ess, float(found.shift().mean())
    # k̂ is large and means nothing when the weights are nearly equal.
    reliable = k <= _LARGEST_K and ess * len(found.weights) >= _FEWEST_EFFECTIVE
    close = shift <= _LARGEST_SHIFT and (reliable or ess >= _NEARLY_EQUAL)
    verdict: Verdict = "good" if close else "resample" if reliable else "poor"
    advice = _ADVICE[verdict]
    if not components.converged:
        verdict, advice = "poor", _NOT_CONVERGED
    elif found.impossible > 0.01:
        verdict, advice = "poor", _IMPOSSIBLE.format(found.impossible)
    return Check(verdict, advice, components.converged, k, ess, shift)


def weigh(
    fit: Fit, components: WhitenedComponents, batches: list[Arguments], kwargs: Data, count: int
) -> Importance:
    fit.guide.state.set_up(fit.guide, batches[0], kwargs)
    size = sum(means[0].numel() for means in components.learned().values())
    with fit.program().log_joint(components, batches, kwargs) as joint:
        return importance(
            joint, components, max(min(count, _MOST_SCALARS // size), 200), shared_seed()
        )


def resampled(fit: Fit, batches: list[Arguments], kwargs: Data, count: int) -> dict[str, Tensor]:
    """``count`` draws, picked by their smoothed importance weights from ten times as many."""
    if (components := fit.posterior) is None:
        raise TypeError("Importance resampling needs a guide from EnsemblePatchGuide.posterior.")
    found = weigh(fit, components, batches, kwargs, 10 * count)
    if found.pareto_k > _LARGEST_K and found.relative_ess < _NEARLY_EQUAL:
        warnings.warn(
            f"The importance weights are too uneven to resample by: k̂ is {found.pareto_k:.2f}, and "
            f"{found.relative_ess:.1%} of the draws count. See diagnose.",
            stacklevel=4,
        )
    levels = (torch.randperm(count) + torch.rand(())) / count
    picks = torch.searchsorted(found.weights.cumsum(0)[:-1], levels.double())
    free = components.unflatten(found.points[picks].to(components.like))
    return {name: components.sites[name].constrain(value) for name, value in free.items()}


@torch.no_grad()
def resample(
    model: Model, guide: EnsemblePatchGuide, data: Data = (), *, num_samples: int = 2000
) -> dict[str, Tensor]:
    """Draws of a posterior guide, corrected by Pareto-smoothed importance resampling.

    ``data`` are those of the fit. The result serves as a guide in ``predict`` and ``compare``.
    """
    if not is_count(num_samples):
        raise ValueError(f"num_samples must be a whole number, at least 1, not {num_samples!r}.")
    fit = resolve(model, guide)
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
        fit.program().log_joint(components, batches) as joint,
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
