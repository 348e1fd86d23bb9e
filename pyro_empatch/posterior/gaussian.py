"""The Gaussian with the best ELBO, by damped natural-gradient steps on fixed draws.

By Stein's lemma, regressing the draws' gradients on the draws gives the expected Hessian. A step
moves the precision towards it and the mean by Newton's rule, and is kept if the ELBO rises. It
needs no mode to start from, which a centred hierarchy does not have.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from .joint import Evaluated, LogJoint, Target
from .whitening import MOST_DENSE, Affine

FLATTEST = 0.04
"""One step takes no precision below this share of what it was."""
MOST_STEPS = 300
START_SCALE = 0.1
_LEAST_POSSIBLE, _IMPOSSIBLE_COST = 0.75, 5.0
"""This share of the draws must have a density. The rest count so many nats below the worst."""
_RATE_GROWTH, _RATE_CUT, _LEAST_RATE = 1.5, 3.0, 1e-4
"""Levenberg-Marquardt damping: the rate grows after a kept step, and is cut otherwise."""
_SMALL_RATE, _ROUNDING_SLACK = 0.02, 100.0
"""Where steps this short fail, and promise under so many tolerances, rounding hides the rest."""
_START_SHRINKAGE = 5.0


@dataclass(frozen=True)
class GaussianFit:
    """A Gaussian that an ascent found, with its ``elbo`` on the ascent's own draws."""

    gaussian: Affine
    elbo: float
    converged: bool


def narrow(loc: Tensor, scale: Tensor | float = START_SCALE) -> Affine:
    """A Gaussian with no correlations yet, in the form that its size allows."""
    is_dense = len(loc) <= MOST_DENSE
    eye = torch.eye(len(loc) if is_dense else 0, dtype=loc.dtype, device=loc.device)
    basis = None if is_dense else loc.new_zeros(len(loc), 0)
    return Affine(loc, torch.ones_like(loc) * scale, eye, basis)


def floored(log_prob: Tensor) -> Tensor:
    """The log densities, with a finite floor for the impossible ones.

    A few draws without a density count as worse than the worst. Many rule the fit out.
    """
    finite = log_prob.isfinite()
    if finite.double().mean() < _LEAST_POSSIBLE:
        return torch.full_like(log_prob, -math.inf)
    return torch.where(finite, log_prob, log_prob[finite].min() - _IMPOSSIBLE_COST)


def elbo_of(gaussian: Affine, log_prob: Tensor) -> float:
    entropy = gaussian.log_det() + len(gaussian.loc) * (1 + math.log(2 * math.pi)) / 2
    return float((floored(log_prob).mean() + entropy).nan_to_num(-math.inf, -math.inf, -math.inf))


class Ascent:
    """One ascent. The caller evaluates ``proposal`` on the draws, so that many can share a call.

    ``promise`` is the gain in ELBO that its next full step predicts.
    """

    def __init__(self, start: Affine, draws: Tensor, tolerance: float) -> None:
        self.proposal, self.draws, self.tolerance = start, draws, tolerance
        self.best, self.rate, self.done = GaussianFit(start, -math.inf, False), 1.0, False
        self.recent_gain = self.promise = math.inf

    def update(self, log_prob: Tensor, grad: Tensor) -> None:
        elbo, gaussian = elbo_of(self.proposal, log_prob), self.proposal
        gain = max(elbo - self.best.elbo, 0) if math.isfinite(elbo) else 0
        self.recent_gain = (
            gain if math.isinf(self.recent_gain) and gain else (self.recent_gain + gain) / 2
        )
        slopes = gaussian.pull(grad)
        hessian = slopes.T @ self.draws / -len(slopes)
        if elbo > self.best.elbo and hessian.isfinite().all():
            curvature, self._axes = torch.linalg.eigh((hessian + hessian.T) / 2)
            slope, self._precision = slopes.mean(0) @ self._axes, curvature.clamp_min(FLATTEST)
            newton = slope / curvature.abs().clamp_min(FLATTEST)
            self._shift = self._axes @ newton
            self.promise = float(slope @ newton / 2 + self._precision.log().square().sum() / 4)
            self.best = GaussianFit(gaussian, elbo, self.promise < self.tolerance)
            self.rate, self.done = min(_RATE_GROWTH * self.rate, 1), self.best.converged
        else:
            self.rate /= _RATE_CUT
            self.done = self.rate < _LEAST_RATE
            if self.best.elbo == -math.inf:  # The start reaches where there is no density.
                self.proposal = replace(gaussian, scale=gaussian.scale / _START_SHRINKAGE)
                return
            if self.rate < _SMALL_RATE and self.promise < _ROUNDING_SLACK * self.tolerance:
                self.best, self.done = replace(self.best, converged=True), True
        stretch = (self._axes * self._precision ** (-self.rate / 2)) @ self._axes.T
        self.proposal = self.best.gaussian.then(self.rate * self._shift, stretch)


def advance(target: Target, ascents: Sequence[Ascent]) -> None:
    evaluated = target(torch.cat([ascent.proposal(ascent.draws) for ascent in ascents]))
    parts = evaluated.log_prob.chunk(len(ascents)), evaluated.grad.chunk(len(ascents))
    for ascent, log_prob, grad in zip(ascents, *parts, strict=True):
        ascent.update(log_prob, grad)


def ascend(target: Target, start: Affine, draws: Tensor, steps: int) -> GaussianFit:
    ascent = Ascent(start, draws, 1e-4 * (1 + len(start.loc) / 10))
    with suppress(TimeoutError):
        for _ in range(steps):
            advance(target, [ascent])
            if ascent.done:
                break
    return ascent.best


def fitting_draws(joint: LogJoint, generator: torch.Generator) -> Tensor:
    size = len(joint.start)
    count = max(128, min(8 * size, 2 * size + 1024)) if joint.vectorised else 4 * size + 24
    return balanced_normals(count, size, generator)


def nearest_gaussian(joint: LogJoint) -> GaussianFit:
    """The Gaussian that an ascent from the guide's first component reaches."""
    draws = fitting_draws(joint, torch.Generator().manual_seed(0))
    return ascend(joint, narrow(joint.start), draws, MOST_STEPS)


def fit_mean_and_parameters(
    target: Target, joint: LogJoint, fitted: GaussianFit, draws: Tensor, steps: int
) -> GaussianFit:
    """With the covariance held, the best mean and point parameters of the model, by L-BFGS."""
    from scipy.optimize import minimize

    gaussian, size = fitted.gaussian, len(fitted.gaussian.loc)
    origin = torch.cat([torch.zeros_like(gaussian.loc), joint.get_params()])
    best = fitted.elbo, origin

    def loss(given: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = torch.tensor(given)
        joint.set_params(point[size:])
        evaluated: Evaluated = target(gaussian(draws + point[:size]))
        elbo = elbo_of(gaussian, evaluated.log_prob)
        slope = torch.cat(
            [gaussian.pull(evaluated.grad.mean(0)), evaluated.param_grad / len(draws)]
        )
        if not (math.isfinite(elbo) and slope.isfinite().all()):
            return 1 + abs(fitted.elbo), torch.zeros_like(slope).numpy()
        best = (elbo, point) if elbo > best[0] else best
        return fitted.elbo - elbo, slope.neg().numpy()

    minimize(
        loss, origin.numpy(), jac=True, method="L-BFGS-B", options={"maxfun": steps, "ftol": 1e-5}
    )
    elbo, point = best
    joint.set_params(point[size:])
    return replace(fitted, gaussian=replace(gaussian, loc=gaussian(point[:size])), elbo=elbo)
