"""The family in whitened coordinates, where it is a real posterior. ``posterior/`` finds them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.distributions import balanced_normals
from .._core.foreign import Table, is_traced
from .._core.processes import shared_seed
from .._core.tensors import Keywords, Placement, on_cpu
from .._program.program import Program
from .._program.site import Site, flatten, unflatten
from ..posterior.densities import log_joint
from ..posterior.joint import LogJoint
from ..posterior.mixture import log_mixture
from ..posterior.reparameterisation import (
    SHEAR,
    SHIFT,
    STRETCH,
    local_shapes,
    moved_by,
    next_step_state,
)
from ..posterior.solve import Solution, narrow_start, quick_starts
from ..posterior.whitening import MOST_DENSE, PREFIX, Whitening
from .components import Components, Noise
from .draw import Draw
from .marginals import Marginal, Simulated

_MARGINAL_SCALARS = 2**24
_STEP_STATE, _STEPS, _UNIT = (PREFIX + name for name in ("pace", "steps", "unit"))
_SETTLING_STEPS = 100


@dataclass(eq=False)
class WhitenedComponents(Components):
    """θ = T(M_k + ε), jointly over all latents. T lives in ``buffers``, the owner's own.

    Until it has been fitted, T is the identity and the means are the starting values.
    """

    kind: ClassVar[str] = "EnsemblePatchGuide.posterior"
    predicted_draws: ClassVar[int] = 512
    exported_draws: ClassVar[int] = 2048
    has_fixed_scale: ClassVar[bool] = False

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

    def headline(self) -> str:
        state = "not converged" if self.is_whitened else "not fitted"
        scalars = sum(math.prod(site.shape) for site in self.sites.values())
        return (
            f"{self.kind}: K = {self.mixture.num_components}, "
            f"{'converged' if self.converged else state}\n"
            f"Latents: {len(self.sites)} sites, {scalars:,} scalars"
        )

    def means(self) -> dict[str, Tensor]:
        # A small unit keeps the noise of Adam's rare steps from scattering the components.
        unit = self.buffers.get(_UNIT, 1)
        return {name: learned * unit for name, learned in self.learned().items()}

    def local_parameters(self) -> dict[str, Tensor]:
        """The parameters through which gradients move T."""
        return {key: self.table[key] for key in (SHIFT, STRETCH, SHEAR) if key in self.table}

    def describe(self, sites: dict[str, Site]) -> None:
        super().describe(sites)
        if not self.is_whitened:  # An optimiser may be given the parameters before the first step.
            size = sum(math.prod(site.shape) for site in sites.values())
            self._reset_local(local_shapes(size, size <= MOST_DENSE))

    def _reset_local(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for key, parameter in self.local_parameters().items():
            parameter.detach().zero_()
            if parameter.shape != shapes.get(key):
                del self.table[key]
        with torch.inference_mode(False):
            for key, shape in shapes.items():
                if key not in self.table:
                    self.table[key] = nn.Parameter(self.like.new_zeros(shape))

    def whitening(self) -> Whitening:
        """T as it is now."""
        held, local = Whitening.of(self.buffers), self.local_parameters()
        if not (torch.is_grad_enabled() or is_traced() or any(p.any() for p in local.values())):
            return held
        affine, change = moved_by(held.affine, local, self.buffers[_STEP_STATE])
        return replace(held, affine=affine, log_det=held.log_det + change)

    @torch.no_grad()
    def extra_state(self) -> dict[str, Tensor]:
        """The buffers that stand for T when the local parameters are zero; none if they are."""
        if not (
            self.is_whitened
            and any(parameter.any() for parameter in self.local_parameters().values())
        ):
            return {}
        step_state, steps = next_step_state(self.buffers[_STEP_STATE]), self.buffers[_STEPS] + 1
        return self.whitening().tensors() | {_STEP_STATE: step_state, _STEPS: steps}

    def advance(self) -> None:
        if is_traced() or not torch.is_grad_enabled() or not (folded := self.extra_state()):
            return
        with torch.no_grad():
            for key, tensor in folded.items():
                self.buffers[key].copy_(tensor)
            for parameter in self.local_parameters().values():
                parameter.zero_()

    def on_the_cpu(self) -> tuple[Whitening, Tensor]:
        """T and the means [K, D], in double precision."""
        place = Placement(torch.device("cpu"), torch.float64)
        with torch.no_grad():
            means = flatten(self.means(), self.mixture.num_components)
            return Whitening.of(place(self.whitening().tensors())), place(means)

    def take(self, solution: Solution) -> None:
        """Become this solution."""
        count = self.mixture.num_components
        self.load_extra_state(
            {_UNIT: self.like.new_tensor(1 / count)} | solution.whitening.tensors()
        )
        self.adopt(self.unflatten(solution.means * count), self.patch)

    def load_extra_state(self, state: Mapping[str, Tensor]) -> None:
        """Take the T that ``state`` holds, or the identity if it has none."""
        like, old = self.like, {k: t for k, t in self.buffers.items() if k.startswith(PREFIX)}
        for key in old:
            del self.buffers[key]
        if not (tensors := {key: t for key, t in state.items() if key.startswith(PREFIX)}):
            return
        size = len(tensors[f"{PREFIX}loc"])
        fresh = {_STEP_STATE: like.new_zeros(3, 2, size), _STEPS: torch.tensor(0)}
        with torch.inference_mode(False):
            for key, tensor in (fresh | tensors).items():
                dtype = like.dtype if tensor.is_floating_point() else None
                value = tensor.detach().to(like.device, dtype, copy=True)
                fits = key in old and old[key].shape == value.shape  # An optimiser may hold these.
                self.buffers[key] = old[key].copy_(value) if fits else value
        self._reset_local(local_shapes(size, f"{PREFIX}basis" not in tensors))

    def find_start(self, program: Program, args: Arguments, kwargs: Keywords) -> None:
        """Take the best T that a few seconds find, where ``SVI`` has come before ``fit``."""
        count = self.mixture.num_components
        self.take(narrow_start(flatten(self.means(), count).detach()[0].clone(), count))
        # Where this call does not define a posterior, as with amortised latents, that has to do.
        density = log_joint_of(self, program, [args], kwargs)
        with suppress(ValueError, FloatingPointError, TimeoutError), density as joint:
            for solution in quick_starts(joint, count, shared_seed()):
                self.take(solution)

    def caveat(self, prior_scales: Mapping[str, float]) -> str | None:
        if self.converged:
            return None
        return (
            f"This posterior guide has not {'converged' if self.is_whitened else 'been fitted'}, "
            "so its spread cannot be trusted. Train on, or call fit(model, guide, data)."
        )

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
    def simulate(self, count: int, *, balanced: bool = False) -> tuple[Tensor, Tensor]:
        """Unconstrained draws [n, D] and their log density, in double precision on the CPU.

        ``balanced`` ones are the same each time.
        """
        seed = 0 if balanced else shared_seed()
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
        draws = self.unflatten(self.simulate(count, balanced=True)[0].to(self.like))
        return {
            k: Simulated(self.sites.get(k, Site(k, ())).constrain(values))
            for k, values in draws.items()
        }


def log_joint_of(
    components: Components, program: Program, batches: Sequence[Arguments], kwargs: Keywords
) -> AbstractContextManager[LogJoint]:
    """The model's density over the components' sites, which starts from the first of them."""
    start = {name: centres[0].detach() for name, centres in components.centres().items()}
    return log_joint(program, components.sites, start, batches, kwargs)
