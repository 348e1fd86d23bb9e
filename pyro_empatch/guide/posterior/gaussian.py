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

from ..._family.whitening import Affine, balanced_normals
from ..._program.joint import Evaluated, LogJoint, Target

FLATTEST = 0.04
"""One step takes no precision below this share of what it was."""
MOST_STEPS = 300
_START_SCALE = 0.1


@dataclass(frozen=True)
class Fitted:
    """A Gaussian that an ascent found, with its ``elbo`` on the ascent's own draws."""

    gaussian: Affine
    elbo: float
    converged: bool


def narrow(loc: Tensor, *, dense: bool = True) -> Affine:
    eye = torch.eye(len(loc) if dense else 0, dtype=loc.dtype, device=loc.device)
    return Affine(
        loc, torch.full_like(loc, _START_SCALE), eye, None if dense else loc.new_zeros(len(loc), 0)
    )


def floored(log_prob: Tensor) -> Tensor:
    """The log densities, with a finite floor for the impossible ones.

    A few draws without a density count as worse than the worst. Many rule the fit out.
    """
    finite = log_prob.isfinite()
    if finite.double().mean() < 0.75:
        return torch.full_like(log_prob, -math.inf)
    return torch.where(finite, log_prob, log_prob[finite].min() - 5)


def elbo_of(gaussian: Affine, log_prob: Tensor) -> float:
    entropy = gaussian.log_det() + len(gaussian.loc) * (1 + math.log(2 * math.pi)) / 2
    return float((floored(log_prob).mean() + entropy).nan_to_num(-math.inf, -math.inf, -math.inf))


class Climb:
    """One ascent. The caller evaluates ``proposal`` on the draws, so that many can share a call."""

    def __init__(self, start: Affine, draws: Tensor, tolerance: float) -> None:
        self.proposal, self.draws, self.tolerance = start, draws, tolerance
        self.best, self.rate, self.done = Fitted(start, -math.inf, False), 1.0, False
        self.pace = math.inf  # The recent gain in a step.

    def update(self, log_prob: Tensor, grad: Tensor) -> None:
        elbo, gaussian = elbo_of(self.proposal, log_prob), self.proposal
        gain = max(elbo - self.best.elbo, 0) if math.isfinite(elbo) else 0
        self.pace = gain if math.isinf(self.pace) and gain else (self.pace + gain) / 2
        slopes = gaussian.pull(grad)
        hessian = slopes.T @ self.draws / -len(slopes)
        if elbo > self.best.elbo and hessian.isfinite().all():
            curvature, self._axes = torch.linalg.eigh((hessian + hessian.T) / 2)
            slope, self._precision = slopes.mean(0) @ self._axes, curvature.clamp_min(FLATTEST)
            newton = slope / curvature.abs().clamp_min(FLATTEST)
            self._shift = self._axes @ newton
            self._promise = float(slope @ newton / 2 + self._precision.log().square().sum() / 4)
            self.best = Fitted(gaussian, elbo, self._promise < self.tolerance)
            self.rate, self.done = min(1.5 * self.rate, 1), self.best.converged
        else:
            self.rate /= 3
            self.done = self.rate < 1e-4
            if self.best.elbo == -math.inf:  # The start reaches where there is no density.
                self.proposal = replace(gaussian, scale=gaussian.scale / 5)
                return
            if (
                self.rate < 0.02 and self._promise < 100 * self.tolerance
            ):  # Rounding hides the rest.
                self.best, self.done = replace(self.best, converged=True), True
        stretch = (self._axes * self._precision ** (-self.rate / 2)) @ self._axes.T
        self.proposal = self.best.gaussian.then(self.rate * self._shift, stretch)


def advance(target: Target, climbs: Sequence[Climb]) -> None:
    found = target(torch.cat([climb.proposal(climb.draws) for climb in climbs]))
    parts = found.log_prob.chunk(len(climbs)), found.grad.chunk(len(climbs))
    for climb, log_prob, grad in zip(climbs, *parts, strict=True):
        climb.update(log_prob, grad)


def ascend(target: Target, start: Affine, draws: Tensor, steps: int) -> Fitted:
    climb = Climb(start, draws, 1e-4 * (1 + len(start.loc) / 10))
    with suppress(TimeoutError):
        for _ in range(steps):
            advance(target, [climb])
            if climb.done:
                break
    return climb.best


def fitting_draws(joint: LogJoint, generator: torch.Generator) -> Tensor:
    size = len(joint.start)
    count = max(128, min(8 * size, 2 * size + 1024)) if joint.vectorised else 4 * size + 24
    return balanced_normals(count, size, generator)


def nearest_gaussian(joint: LogJoint) -> Fitted:
    """The Gaussian that an ascent from the guide's first component reaches."""
    draws = fitting_draws(joint, torch.Generator().manual_seed(0))
    return ascend(joint, narrow(joint.start), draws, MOST_STEPS)


def settle(target: Target, joint: LogJoint, fitted: Fitted, draws: Tensor, steps: int) -> Fitted:
    """With the covariance held, the best mean and point parameters of the model, by L-BFGS."""
    from scipy.optimize import minimize

    gaussian, size = fitted.gaussian, len(fitted.gaussian.loc)
    origin = torch.cat([torch.zeros_like(gaussian.loc), joint.get_params()])
    best = fitted.elbo, origin

    def loss(given: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = torch.tensor(given)
        joint.set_params(point[size:])
        found: Evaluated = target(gaussian(draws + point[:size]))
        elbo = elbo_of(gaussian, found.log_prob)
        slope = torch.cat([gaussian.pull(found.grad.mean(0)), found.param_grad / len(draws)])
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
