"""The same ascent where a full covariance costs too much: diagonal, but for a few directions.

The directions are the extreme eigenvectors of the expected Hessian, once it is scaled by its
diagonal. Each step refines them within the span of the last ones, of the Hessian's images of
those, and of what the draws' gradients leave unexplained.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from .gaussian import FLATTEST, GaussianFit, elbo_of, fit_mean_and_parameters
from .joint import Evaluated, LogJoint, Target
from .whitening import Affine

LOW_RANK_DRAWS = 64
_RANK, _NEW_DIRECTIONS, _HESSIAN_DRAWS = 40, 12, 4
_LEAST_STRETCH = 0.15


def ascend_low_rank(
    target: Target, joint: LogJoint, start: Affine, draws: Tensor, steps: int
) -> GaussianFit:
    evaluated, images = target(start(draws)), start.loc.new_zeros(len(start.loc), 0)
    fitted, calm = GaussianFit(start, elbo_of(start, evaluated.log_prob), False), 0
    with suppress(TimeoutError):
        for _ in range(steps if math.isfinite(fitted.elbo) else 0):
            before = fitted.elbo
            propose, images = _step(target, fitted.gaussian, draws, evaluated, images)
            for rate in (1, 1 / 2, 1 / 5, 1 / 20):
                proposal = propose(rate)
                if (elbo := elbo_of(proposal, target(proposal(draws)).log_prob)) > before:
                    fitted = GaussianFit(proposal, elbo, False)
                    break
            fitted = fit_mean_and_parameters(target, joint, fitted, draws, 8)
            calm = calm + 1 if fitted.elbo - before < 0.05 + 1e-5 * len(start.loc) else 0
            if calm == 2:
                return replace(fitted, converged=True)
            evaluated = target(fitted.gaussian(draws))
    return fitted


def _step(
    target: Target, old: Affine, draws: Tensor, evaluated: Evaluated, images: Tensor
) -> tuple[Callable[[float], Affine], Tensor]:
    """The proposal for each rate, and the Hessian times the directions that the full step keeps."""
    assert old.basis is not None
    slopes = old.pull(evaluated.grad)
    diagonal = (slopes * draws).mean(0).neg().clamp_min(FLATTEST)
    unexplained = slopes - slopes.mean(0) + draws * diagonal
    fresh = torch.linalg.svd(
        unexplained[: len(draws) // 2] / diagonal.sqrt(), full_matrices=False
    ).Vh
    full = old.scale / diagonal.sqrt()
    spans = (
        old.basis * old.scale[:, None],
        images * full.square()[:, None],
        (fresh[:_NEW_DIRECTIONS] * full).T,
    )
    directions = torch.linalg.qr(torch.cat(spans, 1) / full[:, None]).Q * full[:, None]

    # Make the directions orthonormal in the old fit's own coordinates.
    whitened = torch.linalg.qr(replace(old, loc=0 * old.loc).invert(directions.T).T).Q.T
    directions, pushed = old(whitened) - old.loc, torch.zeros_like(whitened)
    for i in range(_HESSIAN_DRAWS):
        row, sign = i // 2 + i % 2 * len(draws) // 2, 0.5 - i % 2
        moved = target(old(draws[row]) + sign * directions)
        pushed += (
            (evaluated.grad[row] - moved.grad)
            * moved.log_prob.isfinite()[:, None]
            / (sign * _HESSIAN_DRAWS)
        )
    hessian = pushed @ directions.T
    curvature, axes = torch.linalg.eigh((hessian + hessian.T) / 2)

    def extremes(rate: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        scale = old.scale / diagonal ** (rate / 2)
        spread = axes * curvature.clamp_min(FLATTEST) ** (-rate / 2)
        basis, stretch, mixing = torch.linalg.svd(
            (directions / scale).T @ spread, full_matrices=False
        )
        sizes = stretch.log().abs()
        kept = sizes.argsort(descending=True)[: min(_RANK, int((sizes > _LEAST_STRETCH).sum()))]
        return scale, basis[:, kept], stretch[kept], spread @ mixing[kept].T

    def propose(rate: float) -> Affine:
        scale, basis, stretch, _ = extremes(rate)
        return Affine(old.loc, scale, stretch.diag(), basis)

    return propose, pushed.T @ extremes(1)[3]
