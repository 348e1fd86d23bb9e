"""The stages of a posterior's fit, each dropped if it clearly lowers the ELBO."""

import math
import time
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..._family.site import flatten, unflatten
from ..._family.whitened import WhitenedComponents
from ..._family.whitening import MOST_DENSE, Affine, Whitening, balanced_normals
from ..._program.joint import Evaluated, LogJoint, Target
from .gaussian import MOST_STEPS, Fitted, ascend, fitting_draws, narrow, settle
from .hierarchy import find_pooling, pooled
from .low_rank import LOW_RANK_DRAWS, ascend_low_rank
from .mixture import (
    Approximation,
    find_modes,
    least_gaussian,
    masses,
    refine,
    separate,
    split_components,
)

_START_WORK, _START_SECONDS = 250, 5.0
"""The work ends most starts, so that a seed repeats them. The clock ends a slow model's."""
_ROUGH_STEPS = 40
_GAUSSIAN_ENOUGH = 0.012
"""Below this variance of the log importance weights, a mixture has nothing left to gain."""


class Stage(NamedTuple):
    elbo: float
    data_term: float


@dataclass(frozen=True)
class _Candidate:
    """An approximation, with fresh draws ``u`` from it and what the model says of them."""

    stage: Stage
    approximation: Approximation
    u: Tensor
    found: Evaluated
    log_weights: Tensor


def solve(
    joint: LogJoint,
    components: WhitenedComponents,
    seed: int,
    *,
    steps: int | None = None,
    effort: Literal["full", "rough"] = "full",
    first: Affine | None = None,
) -> list[Stage]:
    """Fit ``components`` and the model's point parameters. ``steps`` limits each stage's.

    A ``"rough"`` fit is all that chains or ``SVI`` need to start from.
    """
    rough, refined = effort == "rough" and not joint.parameters, effort == "full"
    count, size = components.mixture.num_components, len(joint.start)
    generator, limit, dense = (
        torch.Generator().manual_seed(seed),
        steps or (_ROUGH_STEPS if rough else MOST_STEPS),
        size <= MOST_DENSE,
    )
    draws = fitting_draws(joint, generator) if dense and not rough else _few_draws(size, generator)
    usual = min(max(2**28 // joint.bytes_a_point, 128), 512 if rough else 2048, 2**22 // size)

    def assess(target: Target, each: Approximation | Affine, trials: int = usual) -> _Candidate:
        if isinstance(each, Affine):
            each = Approximation(each, draws.new_zeros(1, size))
        u = each.draw(trials, torch.Generator().manual_seed(seed + 1))
        found = target(each.affine(u))
        log_weights = each.log_weights(u, found.log_prob)
        stage = Stage(float(log_weights.mean()), float(found.data_term.nanmean()))
        return _Candidate(stage, each, u, found, log_weights)

    def climb(target: Target, start: Affine) -> Fitted:
        if not dense:
            return ascend_low_rank(
                target, joint, start, draws, limit // 10 if rough else min(limit, 100)
            )
        fitted = ascend(target, start, draws, min(limit, 5) if joint.parameters else limit)
        for _ in range(min(limit, 100) if joint.parameters and math.isfinite(fitted.elbo) else 0):
            before, moved = fitted.elbo, settle(target, joint, fitted, draws, 20)
            fitted = ascend(target, moved.gaussian, draws, 10)
            if fitted.elbo - before < 2e-4:
                return fitted
        return replace(fitted, converged=False) if joint.parameters else fitted

    first = first or narrow(joint.start, dense=dense)
    stages = [assess(joint, first, len(draws)).stage]
    for _ in range(2 * bool(joint.angles)):
        joint.centre = joint.start = (first := climb(joint, first).gaussian).loc
    if dense:
        first = climb(joint, first).gaussian if joint.parameters else first
        modes = find_modes(joint, first, limit, generator)
        if not rough:
            modes = separate(joint, [ascend(joint, each.gaussian, draws, limit) for each in modes])
        modes = [climb(joint, modes[0].gaussian)] if joint.parameters and len(modes) == 1 else modes
    else:
        modes = [climb(joint, first)]
    if not math.isfinite(modes[0].elbo):
        raise FloatingPointError(
            "The model's log density, or its gradient, is not finite near any starting point. "
            "Check the data for NaN, or give the guide an init_loc_fn."
        )
    counts = [count]
    if len(modes) > 1:
        counts = _allot(masses(joint, [each.gaussian for each in modes], generator), count)
        modes, counts = (
            [m for m, n in zip(modes, counts, strict=True) if n],
            [n for n in counts if n],
        )

    target: Target = joint
    best, pooling = assess(joint, modes[0].gaussian), None
    stages.append(best.stage)
    curved = len(modes) == 1 and best.log_weights.var() > _GAUSSIAN_ENOUGH
    if curved and (found := find_pooling(joint, modes[0].gaussian, generator)) is not None:
        before, fitted = joint.get_params(), climb(pooled(joint, found), modes[0].gaussian)
        other = assess(pooled(joint, found), fitted.gaussian)
        if other.stage.elbo > best.stage.elbo:
            best, pooling, target, modes = other, found, pooled(joint, found), [fitted]
            stages.append(best.stage)
        else:
            joint.set_params(before)

    uneven = refined and best.log_weights.var() > _GAUSSIAN_ENOUGH
    if dense and count > 1 and (len(modes) > 1 or uneven):
        directions = least_gaussian(best.approximation.affine.pull(best.found.grad) + best.u)
        mixture = split_components([each.gaussian for each in modes], counts, directions, generator)
        if refined or (rough and len(modes) > 1):
            needed = 50 if len(modes) == 1 and best.log_weights.var() < 0.1 else 100
            mixture = refine(
                target, mixture, min(limit, needed if joint.vectorised else needed // 3), generator
            )
        other = assess(target, mixture)
        if len(modes) > 1 or other.stage.elbo > best.stage.elbo - 0.02:
            best = other
            stages.append(best.stage)

    affine, converged = best.approximation.affine, torch.tensor(all(m.converged for m in modes))
    rounding = torch.finfo(components.like.dtype).eps * affine.loc.abs() / affine.deviations()
    if rounding.max() > 0.5:
        lost = unflatten(rounding, joint.shapes)
        raise ValueError(
            f"The posterior of {max(lost, key=lambda name: lost[name].max())!r} is too narrow for "
            f"its size to be held in {components.like.dtype}. Centre the data, or pass them all as "
            f"tensors of double precision."
        )
    whitening = Whitening(affine, pooling, affine.log_det(), converged)
    components.whiten(whitening.tensors(), best.approximation.means.expand(count, size))
    return stages


def start_quickly(joint: LogJoint, components: WhitenedComponents, seed: int) -> None:
    """Give ``SVI`` the best start that a few seconds find, and leave the model's parameters alone.

    It raises ``TimeoutError`` if the time ends it, and keeps what it had by then.
    """
    if joint.is_partial:  # Draws as wide as the prior would throw the other guides off.
        return
    size, generator = len(joint.start), torch.Generator().manual_seed(seed)
    joint.weight = 1 / joint.prior_weight  # Whoever scales a whole model scales its guide too.
    joint.parameters, joint.allowance = [], _START_WORK
    joint.deadline = time.monotonic() + _START_SECONDS
    first = narrow(joint.start, dense=size <= MOST_DENSE)
    draws = _few_draws(size, generator)
    if size <= MOST_DENSE:
        fitted = ascend(joint, first, draws, _ROUGH_STEPS)
    else:
        fitted = ascend_low_rank(joint, joint, first, draws, 10)
    if math.isfinite(fitted.elbo):
        first = fitted.gaussian
    _start_at(first, components)
    if size <= MOST_DENSE:
        solve(joint, components, seed, effort="rough", first=first)


def _few_draws(size: int, generator: torch.Generator) -> Tensor:
    """Standard normal draws for a rough dense fit of ``size`` latents, or for a low-rank one."""
    count = max(2 * size + 8, 32) if size <= MOST_DENSE else LOW_RANK_DRAWS
    return balanced_normals(count, size, generator)


def _start_at(affine: Affine, components: WhitenedComponents) -> None:
    whitening = Whitening(affine, None, affine.log_det(), torch.tensor(False))
    components.whiten(
        whitening.tensors(),
        affine.loc.new_zeros(components.mixture.num_components, len(affine.loc)),
    )


def _allot(shares: Tensor, count: int) -> list[int]:
    """Whole numbers of components, by largest remainders."""
    counts = (shares * count).floor()
    counts[(shares * count - counts).argsort(descending=True)[: count - int(counts.sum())]] += 1
    return counts.long().tolist()


def start_narrow(components: WhitenedComponents) -> None:
    """Coordinates for ``SVI`` to work in, round the starting values."""
    start = flatten(components.means(), components.mixture.num_components).detach()[0].clone()
    _start_at(narrow(start, dense=len(start) <= MOST_DENSE), components)
