"""The stages of a posterior's fit, each dropped if it clearly lowers the ELBO.

First come Gaussians at the modes, then any hierarchy is straightened, and last the components are
spread over what a Gaussian misses.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from .._program.site import unflatten
from .gaussian import (
    MOST_STEPS,
    GaussianFit,
    ascend,
    elbo_of,
    fit_mean_and_parameters,
    fitting_draws,
    narrow,
)
from .hierarchy import find_pooling, pulled_back
from .joint import Evaluated, LogJoint, Target
from .low_rank import LOW_RANK_DRAWS, ascend_low_rank
from .mixture import Approximation, least_gaussian, refine, split_components
from .modes import Modes, masses, separate
from .search import find_modes, lone_mode
from .whitening import MOST_DENSE, Affine, Pooling, Whitening

Effort = Literal["full", "rough"]
"""A rough fit is all that chains or ``SVI`` need to start from."""

_NARROW_DRAWS, _NARROW_STEPS = 4, 50
_START_WORK = 320
"""A few seconds' work. A clock would let the machine decide what a seed gives."""
_ROUGH_STEPS, _ROUGH_LOW_RANK_STEPS, _MOST_LOW_RANK_STEPS = 40, 10, 100
_FIRST_STEPS, _PARAMETER_STEPS, _GAUSSIAN_STEPS, _MOST_ROUNDS, _ROUND_TOLERANCE = (
    5,
    20,
    10,
    100,
    2e-4,
)
"""A model's point parameters and the Gaussian take turns, until a round gains so little."""
_GAUSSIAN_ENOUGH, _NEARLY_GAUSSIAN = 0.012, 0.1
"""Variances of the log importance weights: below the first, a mixture has nothing left to gain."""
_REFINING_STEPS = 100
"""A posterior that is nearly Gaussian gets half as many, and a costly one a third."""
_ELBO_NOISE, _MOST_POLISHED = 0.02, 32
_FEWEST_TRIALS, _ROUGH_TRIALS, _MOST_TRIALS, _TRIAL_BYTES, _TRIAL_SCALARS = (
    128,
    512,
    2048,
    2**28,
    2**22,
)
"""The fresh draws on which a stage is judged, and the most memory that they may take."""


class Stage(NamedTuple):
    elbo: float
    data_term: float


class Solution(NamedTuple):
    """The ``whitening``, the components' ``means`` [K, D] within it, and how the fit got there."""

    whitening: Whitening
    means: Tensor
    stages: Sequence[Stage] = ()
    modes: Modes | None = None


@dataclass(frozen=True)
class _Candidate:
    """An approximation of the ``target``, with fresh draws ``u`` and their densities."""

    target: Target
    approximation: Approximation
    u: Tensor
    evaluated: Evaluated
    log_weights: Tensor

    @property
    def stage(self) -> Stage:
        return Stage(float(self.log_weights.mean()), float(self.evaluated.data_term.nanmean()))

    @property
    def is_gaussian_enough(self) -> bool:
        return not self.log_weights.var() > _GAUSSIAN_ENOUGH


@dataclass(frozen=True)
class _Settings:
    """What all stages share: the fixed ``draws`` to fit on, and each stage's most ``steps``."""

    draws: Tensor
    steps: int
    is_rough: bool
    trials: int
    seed: int
    generator: torch.Generator

    @property
    def is_dense(self) -> bool:
        return self.draws.shape[1] <= MOST_DENSE

    def assess(self, target: Target, fit: Approximation | Affine, trials: int = 0) -> _Candidate:
        if isinstance(fit, Affine):
            fit = Approximation(fit, torch.zeros_like(self.draws[:1]))
        u = fit.draw(trials or self.trials, torch.Generator().manual_seed(self.seed + 1))
        evaluated = target(fit.affine(u))
        return _Candidate(target, fit, u, evaluated, fit.log_weights(u, evaluated.log_prob))


def solve(
    joint: LogJoint,
    count: int,
    seed: int,
    *,
    steps: int | None = None,
    effort: Effort = "full",
    first: Affine | None = None,
) -> Solution:
    """The best mixture of ``count`` components, in at most so many ``steps`` a stage.

    Any point parameters of the model are fitted too, and are left at their best values.
    """
    settings = _settings(joint, seed, steps, is_rough=effort == "rough" and not joint.parameters)
    first = first or narrow(joint.start)
    stages = [settings.assess(joint, first, len(settings.draws)).stage]
    if joint.angles:
        for _ in range(2):  # Each angle's window has to move to where its mass is.
            first = _fit_gaussian(joint, joint, first, settings).gaussian
            joint = joint.centred_on(first.loc)
    found = _modes(joint, first, settings)
    typical = found.fits[0].gaussian(settings.draws[:: len(settings.draws) // 4])
    if (precise := joint.precise_at(typical)) is not joint:
        found = _modes(joint := precise, found.fits[0].gaussian, settings)
    modes, counts = _covered(joint, found, count, settings)
    best, pooling = settings.assess(joint, modes[0].gaussian), None
    stages.append(best.stage)
    is_curved = len(modes) == 1 and not best.is_gaussian_enough
    if is_curved and (straightened := _straightened(joint, modes[0], best, settings)):
        best, pooling, modes = straightened
        stages.append(best.stage)
    is_uneven = effort == "full" and not best.is_gaussian_enough
    if settings.is_dense and count > 1 and (len(modes) > 1 or is_uneven):
        refines = effort == "full" or settings.is_rough
        mixture = _mixture(joint, best, modes, counts, settings, refines)
        if len(modes) > 1 or mixture.stage.elbo > best.stage.elbo - _ELBO_NOISE:
            best = mixture
            stages.append(best.stage)
    affine, converged = best.approximation.affine, torch.tensor(all(m.converged for m in modes))
    _require_precision(joint, affine)
    means = best.approximation.means.expand(count, -1)
    return Solution(Whitening(affine, pooling, affine.log_det(), converged), means, stages, found)


def modes_round(joint: LogJoint, fitted: Affine, seed: int) -> Modes:
    """The modes, by a rough search that starts at a Gaussian which has been ``fitted`` already."""
    settings = _settings(joint, seed, None, is_rough=True)
    if not settings.is_dense:
        return lone_mode(joint, GaussianFit(fitted, math.nan, True), settings.draws)
    return _modes(joint, fitted, settings)


def _settings(joint: LogJoint, seed: int, steps: int | None, is_rough: bool) -> _Settings:
    size, generator = len(joint.start), torch.Generator().manual_seed(seed)
    is_thorough = size <= MOST_DENSE and not is_rough
    draws = fitting_draws(joint, generator) if is_thorough else _few_draws(size, generator)
    affordable = max(_TRIAL_BYTES // joint.bytes_a_point, _FEWEST_TRIALS)
    trials = min(affordable, _ROUGH_TRIALS if is_rough else _MOST_TRIALS, _TRIAL_SCALARS // size)
    steps = steps or (_ROUGH_STEPS if is_rough else MOST_STEPS)
    return _Settings(draws, steps, is_rough, trials, seed, generator)


def _fit_gaussian(
    target: Target, joint: LogJoint, start: Affine, settings: _Settings
) -> GaussianFit:
    draws, steps = settings.draws, settings.steps
    if not settings.is_dense:
        steps = steps // 10 if settings.is_rough else min(steps, _MOST_LOW_RANK_STEPS)
        return ascend_low_rank(target, joint, start, draws, steps)
    if not joint.parameters:
        return ascend(target, start, draws, steps)
    fit = ascend(target, start, draws, min(steps, _FIRST_STEPS))
    for _ in range(min(steps, _MOST_ROUNDS) if math.isfinite(fit.elbo) else 0):
        before, moved = (
            fit.elbo,
            fit_mean_and_parameters(target, joint, fit, draws, _PARAMETER_STEPS),
        )
        fit = ascend(target, moved.gaussian, draws, _GAUSSIAN_STEPS)
        if fit.elbo - before < _ROUND_TOLERANCE:
            return fit
    return replace(fit, converged=False)


def _modes(joint: LogJoint, first: Affine, settings: _Settings) -> Modes:
    if not settings.is_dense:
        return lone_mode(
            joint, _possible(_fit_gaussian(joint, joint, first, settings)), settings.draws
        )
    if joint.parameters:
        first = _fit_gaussian(joint, joint, first, settings).gaussian
    modes = find_modes(joint, first, settings.steps, settings.generator)
    _possible(modes.fits[0])
    if not settings.is_rough and len(modes.fits) <= _MOST_POLISHED:
        polished = [
            ascend(joint, fit.gaussian, settings.draws, settings.steps) for fit in modes.fits
        ]
        fits = separate(joint, polished)
        modes = replace(modes, fits=fits, masses=masses(joint, fits, settings.generator))
    if joint.parameters and len(modes.fits) == 1:
        modes = replace(modes, fits=[_fit_gaussian(joint, joint, modes.fits[0].gaussian, settings)])
    _possible(modes.fits[0])
    return modes


def _possible(fit: GaussianFit) -> GaussianFit:
    if not math.isfinite(fit.elbo):
        raise FloatingPointError(
            "The model's log density, or its gradient, is not finite near any starting point. "
            "Check the data for NaN, or give the guide an init_loc_fn."
        )
    return fit


def _covered(
    joint: LogJoint, modes: Modes, count: int, settings: _Settings
) -> tuple[list[GaussianFit], list[int]]:
    """The modes that get some of the ``count`` components, with their numbers.

    The components share one covariance. So one labelling gets them all, where that is better.
    """
    shares = _allot(modes.masses, count)
    fits, counts = (
        [f for f, n in zip(modes.fits, shares, strict=True) if n],
        [n for n in shares if n],
    )
    if modes.relabelling is not None and len(fits) > 1:
        one = settings.assess(joint, modes.fits[0].gaussian)
        # A rough fit is poor on fresh draws, but one labelling's covariance can still be learned.
        reachable = max(one.stage.elbo, modes.fits[0].elbo)
        if _mixture(joint, one, fits, counts, settings, refines=False).stage.elbo < reachable:
            return [modes.fits[0]], [count]
    return fits, counts


def _straightened(
    joint: LogJoint, mode: GaussianFit, rival: _Candidate, settings: _Settings
) -> tuple[_Candidate, Pooling, list[GaussianFit]] | None:
    """A Gaussian in coordinates without the hierarchy's funnel, if it beats the ``rival``."""
    if (pooling := find_pooling(joint, mode.gaussian, settings.generator)) is None:
        return None
    target, parameters = pulled_back(joint, pooling), joint.get_params()
    fit = _fit_gaussian(target, joint, mode.gaussian, settings)
    if (candidate := settings.assess(target, fit.gaussian)).stage.elbo > rival.stage.elbo:
        return candidate, pooling, [fit]
    joint.set_params(parameters)
    return None


def _mixture(
    joint: LogJoint,
    gaussian: _Candidate,
    modes: Sequence[GaussianFit],
    counts: Sequence[int],
    settings: _Settings,
    refines: bool,
) -> _Candidate:
    """Components over the ``modes``, which lie along what the best ``gaussian`` misses."""
    residuals = gaussian.approximation.affine.pull(gaussian.evaluated.grad) + gaussian.u
    gaussians, generator = [mode.gaussian for mode in modes], settings.generator
    mixture = split_components(gaussians, counts, least_gaussian(residuals), generator)
    if refines:
        is_close = len(modes) == 1 and gaussian.log_weights.var() < _NEARLY_GAUSSIAN
        steps = _REFINING_STEPS // 2 if is_close else _REFINING_STEPS
        steps = min(settings.steps, steps if joint.vectorised else steps // 3)
        mixture = refine(gaussian.target, mixture, steps, generator)
    return settings.assess(gaussian.target, mixture)


def _require_precision(joint: LogJoint, affine: Affine) -> None:
    rounding = torch.finfo(joint.dtype).eps * affine.loc.abs() / affine.deviations()
    if rounding.max() > 0.5:
        lost = unflatten(rounding, joint.shapes)
        raise ValueError(
            f"The posterior of {max(lost, key=lambda name: lost[name].max())!r} is too narrow for "
            f"its size to be held in {joint.dtype}. Centre the data, or pass them all as "
            f"tensors of double precision."
        )


def quick_starts(joint: LogJoint, first: Affine, count: int, seed: int) -> Iterator[Solution]:
    """Better and better starts for ``SVI``, until its work is used up and it raises.

    The model's own parameters are left alone.
    """
    if joint.is_partial:  # Draws as wide as the prior would throw the other guides off.
        return
    limited, size = joint.for_a_quick_start(_START_WORK), len(joint.start)
    generator = torch.Generator().manual_seed(seed)
    # While it is narrow, a Gaussian leaves a saddle, where a wide one would span both its sides.
    few = balanced_normals(_NARROW_DRAWS, size, generator)
    moved = fit_mean_and_parameters(
        limited,
        limited,
        GaussianFit(first, elbo_of(first, limited(first(few)).log_prob), False),
        few,
        _NARROW_STEPS,
    )
    if math.isfinite(moved.elbo):
        yield unfitted(first := moved.gaussian, count)
    if size <= MOST_DENSE:
        fit = ascend(limited, first, _few_draws(size, generator), _ROUGH_STEPS)
    else:
        draws = _few_draws(size, generator)
        fit = ascend_low_rank(limited, limited, first, draws, _ROUGH_LOW_RANK_STEPS)
    if not math.isfinite(fit.elbo):
        return
    first = fit.gaussian
    if not fit.converged:  # Its covariance may suit only its own draws, and would mislead SVI.
        fresh = balanced_normals(LOW_RANK_DRAWS, size, generator)
        judge = joint.for_a_quick_start(math.inf)
        rivals = first, narrow(first.loc, first.conditional_deviations())
        first = max(rivals, key=lambda g: elbo_of(g, judge(g(fresh), grad=False).log_prob))
    yield unfitted(first, count)
    # A minibatch's modes and pooling need not be those of all the data, and SVI cannot move them.
    if size <= MOST_DENSE and joint.batch_scale == 1:
        yield solve(limited, count, seed, effort="rough", first=fit.gaussian)


def unfitted(affine: Affine, count: int) -> Solution:
    """One Gaussian as ``count`` equal components, whose fit has not converged."""
    whitening = Whitening(affine, None, affine.log_det(), torch.tensor(False))
    return Solution(whitening, affine.loc.new_zeros(count, len(affine.loc)))


def _few_draws(size: int, generator: torch.Generator) -> Tensor:
    """Standard normal draws for a rough dense fit of ``size`` latents, or for a low-rank one."""
    count = max(2 * size + 8, 32) if size <= MOST_DENSE else LOW_RANK_DRAWS
    return balanced_normals(count, size, generator)


def _allot(shares: Tensor, count: int) -> list[int]:
    """Whole numbers of components, by largest remainders."""
    counts = (shares * count).floor()
    counts[(shares * count - counts).argsort(descending=True)[: count - int(counts.sum())]] += 1
    return counts.long().tolist()
