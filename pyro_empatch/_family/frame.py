"""How ``SVI`` moves whitened coordinates: by parameters that are measured in those coordinates.

Before each step, the last one's change is folded into the map and the parameters return to zero.
So one learning rate suits latents of any units, however the posterior's width changes.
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
_USUAL_GRADIENT, _FORGETTING = 3.0, 0.2
_PATIENCE, _GROWTH, _LONGEST_RUN = 10, 0.15, 150


def frame_shapes(size: int, dense: bool) -> dict[str, tuple[int, ...]]:
    return {SHIFT: (size,), STRETCH: (size,)} | ({SHEAR: (size, size)} if dense else {})


def moved_by(affine: Affine, frame: Mapping[str, Tensor], pace: Tensor) -> tuple[Affine, Tensor]:
    """The map after the ``frame``'s move, and the change in its log determinant.

    ``pace`` [3, 2, D] has each entry's last gradient, for how many steps that has kept its sign,
    and the gradients' recent level. The move grows with that run, so that a start which is
    thousands of standard deviations off is left in a hundred steps. Noise ends a run at once.
    """
    flat, size = torch.cat([each.flatten() for each in frame.values()]), len(affine.loc)
    if flat.requires_grad and not is_traced() and not is_shared():
        flat.register_hook(partial(_levelled, pace))
    move, shear = flat[: 2 * size].view(2, size), flat[2 * size :]
    reach = (_GROWTH * (next_pace(pace)[1].abs() - _PATIENCE).clamp_min(0)).exp()
    reach[0] *= (pace[2, 0] / _USUAL_GRADIENT).clamp(1, 16).sqrt()  # Noise shortens Adam's steps.
    shift, stretch = move + (reach - 1) * move.detach()
    stretch = stretch.asinh()
    if SHEAR not in frame:
        return replace(affine, loc=affine(shift), scale=affine.scale * stretch.exp()), stretch.sum()
    # A row's entries add their noise, so each moves less.
    matrix = stretch.exp().diag() + shear.view(size, size).tril(-1) / size**0.5
    return affine.then(shift, matrix), stretch.sum()


def _levelled(pace: Tensor, gradient: Tensor) -> Tensor:
    """The gradient, scaled down while it is far larger than it is near a posterior.

    Adam would remember such a size for a thousand steps, and all but stop.
    """
    main = gradient[: pace[0].numel()].nan_to_num(0, 0, 0)
    pace[0] += main.view_as(pace[0])
    pace[2].lerp_(main.abs().max(), _FORGETTING)
    return gradient / (pace[2, 0, 0] / _USUAL_GRADIENT).clamp_min(1)


def next_pace(pace: Tensor) -> Tensor:
    sign = pace[0].sign()
    runs = (pace[1] + sign).where(sign * pace[1] > 0, sign).clamp(-_LONGEST_RUN, _LONGEST_RUN)
    return torch.stack([torch.zeros_like(sign), runs, pace[2]])
