"""The family in whitened coordinates, where it is a real posterior."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from .._core.foreign import Table, is_traced
from .._core.tensors import Placement, on_cpu
from .components import Components, Noise
from .draw import Draw
from .frame import SHEAR, SHIFT, STRETCH, frame_shapes, moved_by, next_pace
from .mixture import log_mixture
from .site import Marginal, Simulated, Site, flatten, unflatten
from .whitening import MOST_DENSE, PREFIX, Whitening, balanced_normals

_MARGINAL_SCALARS = 2**24
_PACE, _STEPS, _UNIT = (PREFIX + name for name in ("pace", "steps", "unit"))
_SETTLING_STEPS = 100


@dataclass(eq=False)
class WhitenedComponents(Components):
    """θ = T(M_k + ε), jointly over all latents. T lives in ``buffers``, the owner's own.

    Until it has been fitted, T is the identity and the means are the starting values.
    """

    buffers: Table = field(default_factory=dict)

    @property
    def is_whitened(self) -> bool:
        return f"{PREFIX}loc" in self.buffers

    @property
    def converged(self) -> bool:
        """Whether the solver has converged, or ``SVI`` has had the time to move the start."""
        if not self.is_whitened:
            return False
        return bool(self.buffers[f"{PREFIX}converged"] or self.buffers[_STEPS] >= _SETTLING_STEPS)

    def means(self) -> dict[str, Tensor]:
        # A small unit keeps the noise of Adam's rare steps from scattering the components.
        unit = self.buffers.get(_UNIT, 1)
        return {name: learned * unit for name, learned in self.learned().items()}

    def frame(self) -> dict[str, Tensor]:
        """The parameters through which gradients move T."""
        return {key: self.table[key] for key in (SHIFT, STRETCH, SHEAR) if key in self.table}

    def describe(self, sites: dict[str, Site]) -> None:
        super().describe(sites)
        if not self.is_whitened:  # An optimiser may be given the parameters before the first step.
            size = sum(math.prod(site.shape) for site in sites.values())
            self._reset_frame(frame_shapes(size, size <= MOST_DENSE))

    def _reset_frame(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for key, parameter in self.frame().items():
            parameter.detach().zero_()
            if parameter.shape != shapes.get(key):
                del self.table[key]
        with torch.inference_mode(False):
            for key in (key for key in shapes if key not in self.table):
                self.table[key] = nn.Parameter(self.like.new_zeros(shapes[key]))

    def whitening(self) -> Whitening:
        """T as it is now."""
        held, frame = Whitening.of(self.buffers), self.frame()
        if not (torch.is_grad_enabled() or is_traced() or any(p.any() for p in frame.values())):
            return held
        affine, change = moved_by(held.affine, frame, self.buffers[_PACE])
        return replace(held, affine=affine, log_det=held.log_det + change)

    @torch.no_grad()
    def folded(self) -> dict[str, Tensor]:
        """The buffers that stand for T when the frame is zero; none if it is."""
        if not (self.is_whitened and any(each.any() for each in self.frame().values())):
            return {}
        pace, steps = next_pace(self.buffers[_PACE]), self.buffers[_STEPS] + 1
        return self.whitening().tensors() | {_PACE: pace, _STEPS: steps}

    def advance(self) -> None:
        if is_traced() or not torch.is_grad_enabled() or not (folded := self.folded()):
            return
        with torch.no_grad():
            for key, tensor in folded.items():
                self.buffers[key].copy_(tensor)
            for parameter in self.frame().values():
                parameter.zero_()

    def on_the_cpu(self) -> tuple[Whitening, Tensor]:
        """T and the means [K, D], in double precision."""
        place = Placement(torch.device("cpu"), torch.float64)
        with torch.no_grad():
            means = flatten(self.means(), self.mixture.num_components)
            return Whitening.of(place(self.whitening().tensors())), place(means)

    def whiten(self, tensors: Mapping[str, Tensor], means: Tensor | None = None) -> None:
        """Take another T, and perhaps means [K, D] in its coordinates."""
        old, like = (
            {k: self.buffers.pop(k) for k in list(self.buffers) if k.startswith(PREFIX)},
            self.like,
        )
        shapes = (
            frame_shapes(len(tensors[f"{PREFIX}loc"]), f"{PREFIX}basis" not in tensors)
            if tensors
            else {}
        )
        fresh = (
            {_PACE: like.new_zeros(3, 2, *shapes[SHIFT]), _STEPS: torch.tensor(0)}
            if tensors
            else {}
        )
        if means is not None:
            fresh[_UNIT] = like.new_tensor(1 / self.mixture.num_components)
        with torch.inference_mode(False):
            for key, tensor in (fresh | dict(tensors)).items():
                dtype = like.dtype if tensor.is_floating_point() else None
                value = tensor.detach().to(like.device, dtype, copy=True)
                fits = key in old and old[key].shape == value.shape  # An optimiser may hold these.
                self.buffers[key] = old[key].copy_(value) if fits else value
        if tensors:
            self._reset_frame(shapes)
        if means is not None:
            self.adopt(self.unflatten(means * self.mixture.num_components), self.patch)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        return unflatten(
            flat, {name: site_means.shape[1:] for name, site_means in self.learned().items()}
        )

    def centres(self) -> dict[str, Tensor]:
        """Where T takes the means."""
        means = self.means()
        if not self.is_whitened:
            return means
        return self.unflatten(self.whitening()(flatten(means, self.mixture.num_components))[0])

    def draw(
        self,
        index: Tensor,
        *,
        noise: Noise = "all",
        given: Mapping[str, Tensor] | None = None,
        stacked: bool = False,
    ) -> Draw:
        draw = super().draw(index, noise=noise, given=given, stacked=stacked)
        if not self.is_whitened:
            return draw
        whitening, u = self.whitening(), flatten(draw.values, index.numel()).to(self.like.dtype)
        z, log_det = whitening(u)
        values = {k: part.reshape(draw.values[k].shape) for k, part in self.unflatten(z).items()}
        path = self._path_term(whitening, u, log_det) if z.requires_grad else None
        return replace(draw, values=values, log_det=log_det, path_term=path)

    def _path_term(self, whitening: Whitening, u: Tensor, log_det: Tensor) -> Tensor:
        """Zero, with the gradient that log q has through the draw alone.

        The rest of its gradient averages zero. Without it, there is no noise where q is exact
        (Roeder, Wu and Duvenaud, 2017).
        """
        affine, y = whitening.affine, whitening.affine(u)
        with torch.no_grad():
            means = flatten(self.means(), self.mixture.num_components)
            shares = self.mixture.log_weights(u) + u @ means.T - means.square().sum(1) / 2
            score = affine.pull_inverse(shares.softmax(1) @ means - u)
        term = (score * y).sum(1) - (log_det - whitening.log_det)
        return term - term.detach()

    @on_cpu
    def simulate(self, count: int, seed: int, *, balanced: bool = False) -> tuple[Tensor, Tensor]:
        """Unconstrained draws [n, D] and their log density, in double precision on the CPU."""
        generator, weights = torch.Generator().manual_seed(seed), self.mixture.weights
        means = flatten(self.means(), len(weights)).detach().to("cpu", torch.float64)
        if balanced:
            noise = balanced_normals(count, means.shape[1], generator)
            levels = ((torch.arange(count // 2) + 0.5) / (count // 2)).repeat(2)
        else:
            noise = torch.randn(count, means.shape[1], generator=generator, dtype=torch.float64)
            levels = (torch.randperm(count, generator=generator) + 0.5) / count
        u = means[self.mixture.pick(levels)] + noise
        if not self.is_whitened:
            return u, log_mixture(u, means, weights)
        z, log_det = self.on_the_cpu()[0](u)
        return z, log_mixture(u, means, weights) - log_det

    def marginals(self) -> Mapping[str, Marginal | Simulated]:
        size = sum(values[0].numel() for values in self.learned().values())
        count = min(max(_MARGINAL_SCALARS // size // 128 * 128, 1024), 2**15)
        draws = self.unflatten(self.simulate(count, 0, balanced=True)[0].to(self.like))
        return {
            k: Simulated(self.sites.get(k, Site(k, ())).constrain(values))
            for k, values in draws.items()
        }
