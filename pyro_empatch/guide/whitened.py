"""The family in whitened coordinates, where it is a real posterior. ``posterior/`` finds them."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from .._core.batches import Arguments
from .._core.distributions import balanced_normals
from .._core.foreign import Table, is_traced
from .._core.processes import is_shared, shared_seed
from .._core.tensors import Keywords, Placement, on_cpu
from .._program.program import Program
from .._program.site import Site, flatten, unflatten
from ..posterior.densities import log_joint
from ..posterior.gaussian import START_SCALE, narrow
from ..posterior.joint import LogJoint
from ..posterior.mixture import log_mixture
from ..posterior.reparameterisation import (
    SHEAR,
    SHIFT,
    STRETCH,
    as_moves,
    damped,
    local_shapes,
    moved_by,
)
from ..posterior.solve import Solution, quick_starts, unfitted
from ..posterior.step_size import StepSizes
from ..posterior.whitening import MOST_DENSE, PREFIX, Affine, Whitening
from .components import Components, Noise
from .draw import Draw
from .marginals import Marginal, Simulated

_MARGINAL_SCALARS = 2**24
_STEPS, _UNIT = f"{PREFIX}steps", f"{PREFIX}unit"
_SETTLING_STEPS, _WIDEST_START = 100, 2.5


@dataclass(eq=False)
class WhitenedComponents(Components):
    """θ = T(M_k + ε), jointly over all latents. T lives in ``buffers``, the owner's own.

    Until it has been fitted, T is the identity and the means are the starting values. The search
    for T starts round those, with the ``start_scale``.
    """

    kind: ClassVar[str] = "EnsemblePatchGuide.posterior"
    predicted_draws: ClassVar[int] = 512
    exported_draws: ClassVar[int] = 2048
    has_fixed_scale: ClassVar[bool] = False
    learns_covariance: ClassVar[bool] = True

    buffers: Table = field(default_factory=dict)
    start_scale: float = START_SCALE

    @property
    def is_whitened(self) -> bool:
        return f"{PREFIX}loc" in self.buffers

    @property
    def needs_start(self) -> bool:
        return not self.is_whitened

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

    def own_buffers(self) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in self.buffers.items() if key.startswith(PREFIX)}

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
        held = Whitening.of(self.buffers)
        if not (torch.is_grad_enabled() or is_traced() or self._has_moved):
            return held
        moves = as_moves(self.local_parameters())
        if torch.jit.is_tracing():
            moves, *live = _FoldInGraph.apply(moves, self)
            held = Whitening.of(self.buffers | dict(zip(_floats(held), live, strict=True)))
        if is_traced():
            return _with_affine(held, *moved_by(held.affine, moves))
        if moves.requires_grad and not is_shared():
            moves.register_hook(StepSizes.of(self.buffers).note)
        if self._has_moved:
            held, moves = Whitening.of(self.buffers | self.extra_state()), moves - moves.detach()
        return _with_affine(held, *moved_by(held.affine, moves)) if moves.requires_grad else held

    @property
    def _has_moved(self) -> bool:
        return any(parameter.any() for parameter in self.local_parameters().values())

    @torch.no_grad()
    def extra_state(self) -> dict[str, Tensor]:
        """The buffers that stand for T when the local parameters are zero; none if they are."""
        if not (self.is_whitened and self._has_moved):
            return {}
        held, step_sizes = Whitening.of(self.buffers), StepSizes.of(self.buffers)
        moves = as_moves(self.local_parameters())
        if step_sizes.gradient.any():
            step_sizes, moves = step_sizes.after(moves)
            affine, change = moved_by(held.affine, moves)
            affine, undone = damped(held.affine, affine, self._is_constrained())
            moved = _with_affine(held, affine, change + undone)
        else:  # Its gradients were not seen, as across processes, so the moves stand as they are.
            moved = _with_affine(held, *moved_by(held.affine, moves))
        return moved.tensors() | step_sizes.tensors() | {_STEPS: self.buffers[_STEPS] + 1}

    def _is_constrained(self) -> Tensor:
        """Which of the D scalars belong to a site with a constraint."""
        sizes = [means[0].numel() for means in self.learned().values()]
        flags = [
            name in self.sites and self.sites[name].transform is not None for name in self.keys
        ]
        repeats = torch.tensor(sizes, device="cpu")
        return torch.tensor(flags, device="cpu").repeat_interleave(repeats).to(self.like.device)

    def advance(self) -> None:
        if torch.is_grad_enabled() and not is_traced():
            self.fold()

    def fold(self) -> None:
        """Move T by the last step, and return the local parameters to zero."""
        if not (folded := self.extra_state()):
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
        like, old = self.like, self.own_buffers()
        for key in old:
            del self.buffers[key]
        if not (tensors := {key: t for key, t in state.items() if key.startswith(PREFIX)}):
            return
        size = len(tensors[f"{PREFIX}loc"])
        is_dense = f"{PREFIX}basis" not in tensors
        fresh = StepSizes.start(like, size, is_dense).tensors() | {_STEPS: torch.tensor(0)}
        with torch.inference_mode(False):
            for key, tensor in (fresh | tensors).items():
                dtype = like.dtype if tensor.is_floating_point() else None
                value = tensor.detach().to(like.device, dtype, copy=True)
                fits = key in old and old[key].shape == value.shape  # An optimiser may hold these.
                self.buffers[key] = old[key].copy_(value) if fits else value
        self._reset_local(local_shapes(size, is_dense))

    def find_start(self, program: Program | None, args: Arguments, kwargs: Keywords) -> None:
        """Take the best T that a few seconds find, where ``SVI`` has come before ``fit``.

        Without a ``program`` whose posterior this is, it is the narrow Gaussian round the means.
        """
        count = self.mixture.num_components
        values = flatten(self.means(), count).detach()[0].to("cpu", torch.float64, copy=True)
        self.take(unfitted(first := narrow(values, self.start_scale), count))
        if program is None:
            return
        # Where this call does not define a posterior, as with amortised latents, that has to do.
        density = log_joint_of(self, program, [args], kwargs)
        with suppress(ValueError, FloatingPointError, TimeoutError), density as joint:
            for solution in quick_starts(joint, first, count, shared_seed()):
                self.take(_safely_narrow(solution, self._is_constrained().cpu()))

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
        path = partial(self._path_term, whitening, u, log_det) if z.requires_grad else None
        return replace(draw, values=values, log_det=log_det, path_term=path)

    def _path_term(
        self, whitening: Whitening, u: Tensor, log_det: Tensor, weights: Tensor | float
    ) -> Tensor:
        """Zero, with the gradient that log q has through the draw alone.

        The rest of its gradient averages zero. Without it, there is no noise where q is exact
        (Roeder, Wu and Duvenaud, 2017). For that, each latent's term needs the ``weights`` [D] that
        subsampling gives it in the model.
        """
        affine, y = whitening.affine, whitening.affine(u)
        with torch.no_grad():
            means = flatten(self.means(), self.mixture.num_components)
            shares = self.mixture.log_weights(u) + u @ means.T - means.square().sum(1) / 2
            score = affine.pull_inverse(shares.softmax(1) @ means - u)
        score = score.detach()  # A tracer records no change of the gradients' mode.
        term = (weights * score * y).sum(1) - (log_det - whitening.log_det)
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
        if not self.is_whitened:
            return super().marginals()
        size = sum(values[0].numel() for values in self.learned().values())
        count = min(max(_MARGINAL_SCALARS // size // 128 * 128, 1024), 2**15)
        draws = self.unflatten(self.simulate(count, balanced=True)[0].to(self.like))
        return {k: Simulated(free, self.sites.get(k, Site(k, ()))) for k, free in draws.items()}


class _FoldInGraph(torch.autograd.Function):
    """Folds each step in and notes its gradient, in a JIT's graph, which runs no other Python.

    It returns the moves, now zero, and T's tensors, which the graph would otherwise hold constant.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, moves: Tensor, components: WhitenedComponents
    ) -> tuple[Tensor, ...]:
        if not torch.jit.is_tracing():
            components.fold()
        vars(ctx)["step_sizes"] = StepSizes.of(components.buffers)
        live = [tensor.clone() for tensor in _floats(Whitening.of(components.buffers)).values()]
        ctx.mark_non_differentiable(*live)
        return torch.zeros_like(moves), *live

    @staticmethod
    def backward(ctx: FunctionCtx, gradient: Tensor, *_: Tensor) -> tuple[Tensor, None]:
        return gradient if is_shared() else vars(ctx)["step_sizes"].note(gradient), None


def _floats(whitening: Whitening) -> dict[str, Tensor]:
    return {key: t for key, t in whitening.tensors().items() if t.is_floating_point()}


def _with_affine(whitening: Whitening, affine: Affine, change: Tensor) -> Whitening:
    """The same with another ``affine`` map, whose log determinant is larger by ``change``."""
    return replace(whitening, affine=affine, log_det=whitening.log_det + change)


def _safely_narrow(start: Solution, is_constrained: Tensor) -> Solution:
    """The start, with no constrained latent so wide that a rare draw could overflow.

    An unfinished fit to a few fixed draws does not see what such draws cost.
    """
    if start.whitening.converged:
        return start
    affine = start.whitening.affine
    factors = (_WIDEST_START / affine.deviations()).clamp_max(1).where(is_constrained, 1)
    narrowed = replace(affine, scale=affine.scale * factors)
    return start._replace(whitening=_with_affine(start.whitening, narrowed, factors.log().sum()))


def log_joint_of(
    components: Components, program: Program, batches: Sequence[Arguments], kwargs: Keywords
) -> AbstractContextManager[LogJoint]:
    """The model's density over the components' sites, which starts from the first of them."""
    start = {name: centres[0].detach() for name, centres in components.centres().items()}
    return log_joint(program, components.sites, start, batches, kwargs)
