"""How ``SVI`` moves the whitening: by a local reparameterisation, in the whitened coordinates.

Before each step, the last one's change is folded into the map and the local parameters return to
zero. So one learning rate suits latents of any units, however the posterior's width changes.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from .whitening import Affine

SHIFT, STRETCH, SHEAR = "frame_shift", "frame_stretch", "frame_shear"
"""The local parameters' names."""


def local_shapes(size: int, dense: bool) -> dict[str, tuple[int, ...]]:
    return {SHIFT: (size,), STRETCH: (size,)} | ({SHEAR: (size, size)} if dense else {})


def as_moves(local: Mapping[str, Tensor]) -> Tensor:
    """The local parameters as rows [2 or 2 + D, D]: the shift, the log stretch and the shear."""
    size = len(local[SHIFT])
    # A step of Adam's in every entry of the shear has D times one entry's norm.
    shear = [local[SHEAR].tril(-1) / size] if SHEAR in local else []
    return torch.cat([local[SHIFT][None], local[STRETCH][None], *shear])


def moved_by(affine: Affine, moves: Tensor) -> tuple[Affine, Tensor]:
    """The map after these ``moves``, and the change in its log determinant."""
    shift, stretch = moves[0], moves[1].asinh()
    if len(moves) == 2:
        return replace(affine, loc=affine(shift), scale=affine.scale * stretch.exp()), stretch.sum()
    return affine.then(shift, stretch.exp().diag() + moves[2:].tril(-1)), stretch.sum()


def damped(before: Affine, after: Affine, is_constrained: Tensor) -> tuple[Affine, Tensor]:
    """The map part of the way ``after``, and by how much its log determinant falls short.

    A constrained latent has a unit of its own: 1 is a factor of e. Where its deviation is
    larger, it shifts in that unit. It widens more slowly still, since only rare draws show the
    cost.
    """
    share = (1 / before.scale.clamp_min(1)).where(is_constrained, 1)
    undone = (after.scale / before.scale).log() * (share**3 - 1)
    loc, scale = before.loc.lerp(after.loc, share), after.scale * undone.exp()
    return replace(after, loc=loc, scale=scale), undone.sum()
