"""The log density that chains move in, and its gradient, at the least cost for each call."""

import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.foreign import recording
from .._core.targets import leading
from ..posterior.hierarchy import pulled_back
from ..posterior.joint import LogJoint
from ..posterior.whitening import Transport

_TOLERANCE = 1e-3


class Position(NamedTuple):
    """Each chain's point ``y``, its log density and gradient, and the unconstrained latents."""

    y: Tensor
    log_prob: Tensor
    grad: Tensor
    latents: Tensor

    def where(self, kept: Tensor, other: "Position") -> "Position":
        pairs = zip(self, other, strict=True)
        return Position(*(mine.where(leading(kept, mine), theirs) for mine, theirs in pairs))


Potential = Callable[[Tensor], Position]


def plain_potential(joint: LogJoint, transport: Transport | None) -> Potential:
    """The density in the coordinates that a ``transport`` starts from, by running the model."""
    target = pulled_back(joint, transport)

    def potential(y: Tensor) -> Position:
        evaluated = target(y)
        return Position(
            y, evaluated.log_prob, evaluated.grad, y if transport is None else transport(y)[0]
        )

    return potential


def recorded_potential(joint: LogJoint, transport: Transport | None, examples: Tensor) -> Potential:
    """The same for as many points as ``examples`` [2, chains, D] has, replayed without Python.

    A small model spends nearly all of its time in Pyro's handlers. Where the recording cannot be
    made, or gives other numbers at the second examples, the model is run each time.
    """
    plain = plain_potential(joint, transport)

    def whole(y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y = y.detach().requires_grad_()
        z, log_det = (y, 0.0) if transport is None else transport(y)
        log_prob = joint.traceable(z) + log_det
        (grad,) = torch.autograd.grad(log_prob.sum(), y)
        possible = (log_prob + grad.sum(1)).isfinite()
        return (
            log_prob.detach().where(possible, -math.inf),
            grad.where(possible[:, None], 0),
            z.detach(),
        )

    def potential(y: Tensor) -> Position:
        try:
            with torch.no_grad():
                log_prob, grad, latents, *failures = replay(y)
        except RuntimeError:
            return plain(y)
        # As when one chain's covariance matrix is not positive definite.
        return (
            plain(y)
            if any(codes.any() for codes in failures)
            else Position(y, log_prob, grad, latents)
        )

    if joint.vectorised:
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            replay = recording(whole, examples[0])
            for replayed, wanted in zip(potential(examples[1]), plain(examples[1]), strict=True):
                scale = float(wanted.nan_to_num(0, 0, 0).abs().mean())
                if not torch.allclose(replayed, wanted, _TOLERANCE, _TOLERANCE * scale):
                    return plain
            return potential
    return plain
