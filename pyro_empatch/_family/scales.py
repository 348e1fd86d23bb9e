"""Two whitenings for a network's weights: θ = M + T ε, where T Tᵀ inverts a curvature.

The weights come in blocks. Each is a layer's matrix [O, I], with any bias as its last column.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .components import Components, Noise
from .draw import Draw
from .mixture import Mixture
from .site import Marginal, Site


class Factors(NamedTuple):
    """A block's Jacobian is Σ_t gradients_t inputs_tᵀ, for each of C outputs of N rows.

    ``inputs`` are [N, T, I], where T counts tokens or pixels, and ``gradients`` [C, N, T, O].
    """

    inputs: Tensor
    gradients: Tensor

    def jacobian(self) -> Tensor:
        """As [C, N, O · I]."""
        return (self.gradients.mT @ self.inputs).flatten(2)


class Scale(nn.Module):
    """T, as ``size`` times the inverse root of the curvature plus a prior's precision.

    That prior has the standard deviation ``priors[b]`` in block b.
    """

    name: str
    size: Tensor
    priors: Tensor

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        for key, tensor in tensors.items():
            self.register_buffer(key, tensor)

    def forward(self, noise: Sequence[Tensor]) -> list[Tensor]:
        """T ε, for blocks [S, O, I]."""
        raise NotImplementedError

    def roots(self, factors: Sequence[Factors]) -> Tensor:
        """R [C, N, any], where R Rᵀ is the covariance of a row's outputs at a ``size`` of 1."""
        raise NotImplementedError

    def deviations(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Each weight's standard deviation."""
        raise NotImplementedError

    def log_det(self, shapes: Sequence[torch.Size]) -> Tensor:
        raise NotImplementedError


class LowRank(Scale):
    """The prior, times ``shrink`` [r] along each direction of an orthonormal ``basis`` [r, P]."""

    name = "low-rank"
    basis: Tensor
    shrink: Tensor

    def _shrunk(self, flat: Tensor) -> Tensor:
        return flat + (flat @ self.basis.T * (self.shrink - 1)) @ self.basis

    def _blocks(self, flat: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
        parts = enumerate(flat.split([shape.numel() for shape in shapes], -1))
        return [self.size * self.priors[b] * part.unflatten(-1, shapes[b]) for b, part in parts]

    def forward(self, noise: Sequence[Tensor]) -> list[Tensor]:
        flat = torch.cat([block.flatten(1) for block in noise], 1)
        return self._blocks(self._shrunk(flat), [block.shape[1:] for block in noise])

    def roots(self, factors: Sequence[Factors]) -> Tensor:
        each = (Factors(a * self.priors[b], g).jacobian() for b, (a, g) in enumerate(factors))
        return self._shrunk(torch.cat(list(each), 2))

    def deviations(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        lost = (1 - self.shrink.square()) @ self.basis.square()
        return self._blocks((1 - lost).clamp_min(self.shrink.square().min()).sqrt(), shapes)

    def log_det(self, shapes: Sequence[torch.Size]) -> Tensor:
        counts = self.priors.new_tensor([shape.numel() for shape in shapes])
        return counts @ (self.size * self.priors).log() + self.shrink.log().sum()


class Kronecker(Scale):
    """Independent blocks, whose curvature is a matrix for the outputs times one for the inputs.

    Block b has their eigenvectors ``left{b}`` and ``right{b}``, and their ``…_values{b}``.
    """

    name = "Kronecker"

    def axes(self, b: int) -> tuple[Tensor, Tensor, Tensor]:
        """The block's eigenvectors, and the variance [O, I] along each pair of them."""
        names = "left", "right", "left_values", "right_values"
        left, right, rows, columns = (getattr(self, f"{name}{b}") for name in names)
        return left, right, 1 / (rows[:, None] * columns + self.priors[b] ** -2)

    def forward(self, noise: Sequence[Tensor]) -> list[Tensor]:
        each = zip(noise, map(self.axes, range(len(noise))), strict=True)
        return [self.size * left @ (eps * v.sqrt()) @ right.T for eps, (left, right, v) in each]

    def roots(self, factors: Sequence[Factors]) -> Tensor:
        found = []
        for b, (inputs, gradients) in enumerate(factors):
            left, right, variances = self.axes(b)
            if inputs.shape[1] == 1:
                found.append(gradients[:, :, 0] @ left * self.along_left(inputs[:, 0], b))
            else:
                turned = Factors(inputs @ right, gradients @ left)
                found.append(turned.jacobian() * variances.sqrt().flatten())
        return torch.cat(found, 2)

    def along_left(self, inputs: Tensor, b: int = 0) -> Tensor:
        """The deviations [..., O] of the layer's outputs along ``left``, which are independent."""
        _, right, variances = self.axes(b)
        return ((inputs @ right).square() @ variances.T + 1e-30).sqrt()

    def deviations(self, shapes: Sequence[torch.Size]) -> list[Tensor]:
        each = map(self.axes, range(len(shapes)))
        return [
            self.size * (left.square() @ v @ right.square().T).sqrt() for left, right, v in each
        ]

    def log_det(self, shapes: Sequence[torch.Size]) -> Tensor:
        each = [(self.size * self.axes(b)[2].sqrt()).log().sum() for b in range(len(shapes))]
        return torch.stack(each).sum()


def scale_of(tensors: Mapping[str, Tensor]) -> Scale:
    """The scale whose ``state_dict`` this is, with tensors of its own."""
    return (LowRank if "basis" in tensors else Kronecker)(
        {k: t.clone() for k, t in tensors.items()}
    )


@dataclass(eq=False)
class ScaledComponents(Components):
    """The family with one component and σ = 1, in the coordinates of a ``scale``.

    ``blocks`` names the sites that make up each of its blocks.
    """

    scale: Scale = field(kw_only=True)
    blocks: Sequence[Sequence[str]] = field(kw_only=True)

    def whitening(self) -> Scale:
        """The scale, on the means' device and in their type."""
        like, size = self.like, self.scale.size
        if (size.device, size.dtype) != (like.device, like.dtype):
            with torch.inference_mode(False):
                self.scale.to(like)
        return self.scale

    def draw(
        self,
        index: Tensor,
        *,
        noise: Noise = "all",
        given: Mapping[str, Tensor] | None = None,
        stacked: bool = False,
    ) -> Draw:
        draw = super().draw(index, noise=noise, given=given, stacked=stacked)
        if not draw.noise:
            return draw
        scale, shapes, count = self.whitening(), self._shapes(), index.shape[:-1].numel()
        whole = [
            torch.cat([draw.noise[name].reshape(count, shape[0], -1) for name in block], 2)
            for block, shape in zip(self.blocks, shapes, strict=True)
        ]
        moves = self._by_site(scale(whole))
        values = {k: centre + moves[k].reshape(centre.shape) for k, centre in draw.centres.items()}
        return replace(draw, values=values, log_det=scale.log_det(shapes))

    def marginals(self) -> Mapping[str, Marginal]:
        deviations = self._by_site(self.whitening().deviations(self._shapes()))
        found = {}
        for name, means in self.means().items():
            stretch = deviations[name].reshape(means.shape[1:])
            transform = torch.distributions.AffineTransform(means[0], stretch)
            site = Site(name, tuple(stretch.shape), transform=transform)
            found[name] = _Gaussian(Mixture(1, None, 1.0), torch.zeros_like(means), site, None)
        return found

    def _widths(self, block: Sequence[str]) -> list[int]:
        return [math.prod(self.sites[name].shape[1:]) for name in block]

    def _shapes(self) -> list[torch.Size]:
        return [torch.Size([self.sites[b[0]].shape[0], sum(self._widths(b))]) for b in self.blocks]

    def _by_site(self, matrices: Sequence[Tensor]) -> dict[str, Tensor]:
        return {
            name: part
            for block, matrix in zip(self.blocks, matrices, strict=True)
            for name, part in zip(block, matrix.split(self._widths(block), -1), strict=True)
        }


class _Gaussian(Marginal):
    """A standard normal under the site's affine transform."""

    def moments(self) -> tuple[Tensor, Tensor]:
        parts = vars(self.site.transform)
        return parts["loc"].clone(), parts["scale"].square()
