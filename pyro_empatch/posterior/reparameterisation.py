"""How ``SVI`` moves the whitening: by a local reparameterisation, in the whitened coordinates.

Before each step, the last one's change is folded into the map and the local parameters return to
zero. So one learning rate suits latents of any units, however the posterior's width changes.

The step-size state [3, 2, D] has, for the shift and the stretch of each latent, the last gradient,
the signed number of steps for which that has kept its sign, and the gradients' recent level.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .._core.foreign import is_traced
from .._core.processes import is_shared
from .whitening import Affine

SHIFT, STRETCH, SHEAR = "frame_shift", "frame_stretch", "frame_shear"
"""The local parameters' names."""
_GRADIENT, _RUN, _LEVEL = range(3)
_USUAL_GRADIENT, _FORGETTING = 3.0, 0.2
"""A gradient's size near a posterior, and the share by which the level follows the latest."""
_PATIENCE, _GROWTH, _LONGEST_RUN = 10, 0.15, 150
"""After so many steps of one sign, a move's logarithm grows by so much with each further one."""
_MOST_NOISE = 16


def local_shapes(size: int, dense: bool) -> dict[str, tuple[int, ...]]:
    return {SHIFT: (size,), STRETCH: (size,)} | ({SHEAR: (size, size)} if dense else {})


def moved_by(affine: Affine, local: Mapping[str, Tensor], state: Tensor) -> tuple[Affine, Tensor]:
    """The map after the ``local`` parameters' move, and the change in its log determinant.

    A move grows while its gradient keeps its sign, as in Rprop (Riedmiller and Braun, 1993). So a
    start which is thousands of standard deviations off is left in a hundred steps, and noise ends
    the growth at once.
    """
    flat, size = torch.cat([parameter.flatten() for parameter in local.values()]), len(affine.loc)
    if flat.requires_grad and not is_traced() and not is_shared():
        flat.register_hook(partial(_clipped, state))
    move, shear = flat[: 2 * size].view(2, size), flat[2 * size :]
    reach = (_GROWTH * (next_step_state(state)[_RUN].abs() - _PATIENCE).clamp_min(0)).exp()
    # Noise shortens Adam's steps.
    reach[0] *= (state[_LEVEL, 0] / _USUAL_GRADIENT).clamp(1, _MOST_NOISE).sqrt()
    shift, stretch = move + (reach - 1) * move.detach()
    stretch = stretch.asinh()
    if SHEAR not in local:
        return replace(affine, loc=affine(shift), scale=affine.scale * stretch.exp()), stretch.sum()
    # A row's entries add their noise, so each moves less.
    matrix = stretch.exp().diag() + shear.view(size, size).tril(-1) / size**0.5
    return affine.then(shift, matrix), stretch.sum()


def _clipped(state: Tensor, gradient: Tensor) -> Tensor:
    """Gradient clipping, while it is far larger than near a posterior. It is noted in ``state``.

    Adam would remember such a size for a thousand steps, and all but stop.
    """
    main = gradient[: state[_GRADIENT].numel()].nan_to_num(0, 0, 0)
    state[_GRADIENT] += main.view_as(state[_GRADIENT])
    state[_LEVEL].lerp_(main.abs().max(), _FORGETTING)
    return gradient / (state[_LEVEL, 0, 0] / _USUAL_GRADIENT).clamp_min(1)


def next_step_state(state: Tensor) -> Tensor:
    """The state after the step whose gradient it holds."""
    sign, runs = state[_GRADIENT].sign(), state[_RUN]
    runs = (runs + sign).where(sign * runs > 0, sign).clamp(-_LONGEST_RUN, _LONGEST_RUN)
    return torch.stack([torch.zeros_like(sign), runs, state[_LEVEL]])
