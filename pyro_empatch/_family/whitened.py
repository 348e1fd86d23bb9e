"""``Components`` in whitened coordinates, which make the family a real posterior."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._foreign import Table
from .components import Components, Noise
from .draw import Draw
from .mixture import log_mixture
from .site import Marginal, Simulated, Site
from .whitening import PREFIX, Whitening, balanced_normals, flatten, unflatten

_MARGINAL_SCALARS = 2**24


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
        return self.is_whitened and bool(Whitening.of(self.buffers).converged)

    def whiten(self, tensors: Mapping[str, Tensor], means: Tensor | None = None) -> None:
        """Take another T, and perhaps means [K, D] in its coordinates."""
        for key in [key for key in self.buffers if key.startswith(PREFIX)]:
            del self.buffers[key]
        with torch.inference_mode(False):
            for key, tensor in tensors.items():
                dtype = self.like.dtype if tensor.is_floating_point() else None
                self.buffers[key] = tensor.detach().to(self.like.device, dtype, copy=True)
        if means is not None:
            self.adopt(self.unflatten(means), self.patch)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        return unflatten(flat, {name: own.shape[1:] for name, own in self.learned().items()})

    def centres(self) -> dict[str, Tensor]:
        """Where T takes the means."""
        return self._mapped(self.means(), self.mixture.num_components)[0]

    def draw(
        self,
        index: Tensor,
        *,
        noise: Noise = "all",
        generator: torch.Generator | None = None,
        given: Mapping[str, Tensor] | None = None,
    ) -> Draw:
        draw = super().draw(index, noise=noise, generator=generator, given=given)
        values, log_det = self._mapped(draw.values, index.numel())
        return replace(draw, values=values, log_det=log_det)

    def _mapped(
        self, parts: Mapping[str, Tensor], count: int
    ) -> tuple[dict[str, Tensor], Tensor | float]:
        if not self.is_whitened:
            return dict(parts), 0.0
        z, log_det = Whitening.of(self.buffers)(flatten(parts, count).to(self.like.dtype))
        return {
            k: own.reshape(parts[k].shape).to(parts[k]) for k, own in self.unflatten(z).items()
        }, log_det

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
        own = {
            k: t.to("cpu", torch.float64 if t.is_floating_point() else None)
            for k, t in self.buffers.items()
        }
        z, log_det = Whitening.of(own)(u)
        return z, log_mixture(u, means, weights) - log_det

    def marginals(self) -> Mapping[str, Marginal | Simulated]:
        size = sum(own[0].numel() for own in self.learned().values())
        count = min(max(_MARGINAL_SCALARS // size // 128 * 128, 1024), 2**15)
        draws = self.unflatten(self.simulate(count, 0, balanced=True)[0].to(self.like))
        return {
            k: Simulated(self.sites.get(k, Site(k, ())).constrain(own)) for k, own in draws.items()
        }
