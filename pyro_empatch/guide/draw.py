"""One draw from the family, and the components that it gives the rows of a batch."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn import functional

from .._core.foreign import is_traced
from .._core.tensors import Nest
from .._program.site import flatten
from ..network.gains import split_factor
from ..network.inputs import common_rows
from ..network.runner import Runner
from .mixture import Mixture, Slots, stratified

Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class MixedGains:
    """The sites whose means are ``mixing @ offsets`` [K, C], and the ``sigma`` that they share."""

    offsets: Mapping[str, Tensor]
    mixing: Tensor
    sigma: Tensor | float = 0.0

    def joined(self) -> Tensor:
        """All sites' offsets side by side, [K, D]."""
        return torch.cat(list(self.offsets.values()), 1)

    def split(self, joined: Tensor) -> dict[str, Tensor]:
        """Each site's part of the last dimension."""
        parts = joined.split_with_sizes([t.shape[1] for t in self.offsets.values()], -1)
        return dict(zip(self.offsets, parts, strict=True))

    def mixed(self, offsets: Tensor) -> Tensor:
        """The means of these ``offsets``, in full precision even under autocast."""
        mixing = self.mixing
        return _linear(
            offsets,
            lambda table: (mixing[..., None] * table).sum(1),
            lambda grad: (mixing.T[..., None] * grad).sum(1),
        )

    def centre(self, index: Tensor) -> Tensor:
        """The joined means [D], for the component that ``index`` [D] names for each entry."""
        shares = self.mixing.T.index_select(1, index)
        return _linear(self.joined(), lambda table: (shares * table).sum(0), shares.mul)


def _linear(x: Tensor, function: Map, adjoint: Map) -> Tensor:
    plain = is_traced() or not (x.requires_grad and torch.is_grad_enabled())
    return function(x) if plain else _Linear.apply(x, function, adjoint)


class _Linear(torch.autograd.Function):
    """A linear map that autograd can pass through many times.

    Reentrant checkpointing does so once for each segment, and frees torch's own saved tensors.
    """

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, function: Map, adjoint: Map) -> Tensor:
        ctx.adjoint = adjoint  # type: ignore[attr-defined]
        return function(x)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None  # type: ignore[attr-defined]


@dataclass(frozen=True, eq=False)
class Draw:
    """``values = centres + σ · noise`` in unconstrained space, for the components ``index``.

    The patch's means are in ``tables``, or else come from ``gains``. ``statistics`` are buffers of
    the network that belong to this draw's component. Where ``values`` have been mapped out of
    whitened coordinates, ``log_det`` is that map's log Jacobian, and ``path_term`` gives a less
    noisy gradient of log q, for the latents' weights under subsampling.
    """

    index: Tensor
    values: Mapping[str, Tensor]
    centres: Mapping[str, Tensor]
    noise: Mapping[str, Tensor]
    sigmas: Mapping[str, Tensor | float]
    tables: Mapping[str, Tensor]
    mixture: Mixture
    slots: Mapping[str, Slots]
    by_row: bool
    gains: MixedGains | None = None
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    log_det: Tensor | float = 0.0
    path_term: Callable[[Tensor | float], Tensor] | None = None

    def means(self, name: str) -> Tensor:
        """The K means of one site of the patch."""
        if self.gains is not None and name in self.gains.offsets:
            return self.gains.mixed(self.gains.offsets[name])
        return self.tables[name]

    def for_rows(self, runner: Runner, x: Nest, y: Nest) -> "RowDraws | None":
        """The rows' components, if the draw is to differ between them and they can be told."""
        rows = common_rows((x, y)) if self.by_row and runner.net.training else None
        return None if rows is None else RowDraws(self, rows, filter(split_factor, self.slots))

    def log_density(self, *, exact: bool) -> Tensor:
        """log N(θ; M_k, σ²) for each particle, with no path to M_k, or ``exact``ly log q(θ)."""
        count = self.index.shape[:-1].numel()
        constant = sum(
            self.noise[name].numel() // count * math.log(float(sigma) * math.sqrt(2 * math.pi))
            for name, sigma in self.sigmas.items()
        )
        log_q = torch.rsub(flatten(self.noise, count).square().sum(1), -constant, alpha=0.5)
        log_q = log_q + self.log_overlap() - self.log_det if exact else log_q
        return log_q.view(self.index.shape[:-1])

    def log_overlap(self) -> Tensor:
        """log q(θ) − log N(θ; M_k, σ²), summed over the independent draws, for each particle.

        Working with (M_k − M_j)/σ rather than (θ − M_j)/σ keeps the term j = k exactly zero.
        """
        ratios: dict[int, Tensor] = {}
        for name, slots in self.slots.items():
            means, drawn = self.means(name), self.centres[name]
            particles = drawn.shape[: drawn.dim() - means.dim() + 1]
            gap = (drawn.unsqueeze(len(particles)) - means) / self.sigmas[name]
            terms = -gap * (0.5 * gap + self.noise[name].unsqueeze(len(particles)))
            terms = terms.reshape(particles.numel(), len(means), slots.count, -1).sum(-1)
            ratios[slots.start] = ratios.get(slots.start, 0) + terms
        ratio = torch.cat(list(ratios.values()), -1)
        return (ratio + self.mixture.log_weights(ratio)[:, None]).logsumexp(1).sum(-1)


class RowDraws:
    """The components of the rows in one pass of a network, and their noise at the ``gains``.

    They are drawn before it, so that a layer which is run again takes the same random numbers.
    At other sites the rows share the step's noise.
    """

    tiled = False

    def __init__(self, draw: Draw, num_rows: int, gains: Iterable[str] = ()) -> None:
        self.draw, self.slots, self.num_rows = draw, draw.slots, num_rows
        self._gains = set(gains)
        self._by_row: dict[int, bool] = {}
        device, pick = draw.index.device, draw.mixture.pick
        whole = sorted({slots.start for slots in self.slots.values() if slots.count == 1})
        self._columns = {start: column for column, start in enumerate(whole)}
        self._picked = pick(stratified(num_rows, len(whole), device))
        self._index: dict[int, Tensor] = {}
        for name, slots in self.slots.items():
            # A matrix with a draw for each element cannot differ by row.
            if slots.start not in self._columns and slots.count == slots.shape[0]:
                self.index(name)
        self._noise, self._terms = dict(draw.noise), {}
        if draw.gains is not None and not self._index:
            self._terms = self._gain_terms(draw.gains)
        for name in draw.noise:
            if name in self._gains and name not in self._terms:
                step_noise = draw.noise[name]
                self._noise[name] = step_noise.new_empty(num_rows, *step_noise.shape).normal_()

    def _gain_terms(self, gains: MixedGains) -> dict[str, tuple[Tensor, Tensor, Tensor]]:
        """For each site: 1 + σε [N, C], the rows' shares [N, K] in the offsets, and those."""
        mixing, width = gains.mixing, sum(table.shape[1] for table in gains.offsets.values())
        if gains.offsets.keys() & self.draw.noise.keys():
            noisy = mixing.new_empty(self.num_rows, width).normal_().mul_(gains.sigma).add_(1)
        else:
            noisy = mixing.new_ones(width)
        shares = functional.embedding(self._picked.T, mixing).unbind()
        return {
            name: (ones, shares[self._columns[self.slots[name].start]], gains.offsets[name])
            for name, ones in gains.split(noisy).items()
        }

    def index(self, name: str) -> Tensor:
        """The component of each row and slot, [N, slots]."""
        slots, device = self.slots[name], self.draw.index.device
        if slots.start in self._columns:
            return self._picked.narrow(1, self._columns[slots.start], 1)
        if slots.start not in self._index:
            uniform = torch.rand(self.num_rows, slots.count, device=device, dtype=torch.float32)
            self._index[slots.start] = self.draw.mixture.pick(uniform)
        return self._index[slots.start]

    def joint_index(self) -> Tensor:
        """Under joint coupling, each row's component, or the step's if no layer drew by row."""
        return self._picked[:, 0] if self._by_row.get(0) else self.draw.index[0]

    def holds(self, x: Tensor) -> bool:
        return x.shape[0] == self.num_rows

    def blocks(self, x: Tensor) -> Tensor:
        return x[:, None]

    def table(self, name: str) -> Tensor | None:
        """Every component with the step's noise, [K, ...]; None if each element has its own."""
        whole_rows = math.prod(self.slots[name].shape[1:]) == 1
        return self._noisy(name, self.draw.means(name)) if whole_rows else None

    def choose(self, name: str, outputs: Tensor, axis: int) -> Tensor:
        """Each row's own outputs, where ``axis`` has those of every component in turn."""
        index, every = self.index(name), outputs.unflatten(axis, self.draw.means(name).shape[:2])
        shape = [len(outputs)] + [1] * outputs.dim()
        shape[axis + 1] = index.shape[1]
        index = index.view(shape).expand_as(every.narrow(axis, 0, 1))
        return every.gather(axis, index).squeeze(axis)

    def rows(self, name: str) -> Tensor:
        """Each row's value of a small site, [N, ...]."""
        index, means = self.index(name), self.draw.means(name)
        if index.shape[1] == 1:
            return self._noisy(name, means.index_select(0, index[:, 0]))
        index = index.view(-1, *self.slots[name].shape)
        return self._noisy(name, means.gather(0, index.expand(-1, *means.shape[1:])))

    def scales(self, name: str) -> Tensor:
        """1 plus each row's value of a gain, [N, C]."""
        return torch.addmm(*self._terms[name]) if name in self._terms else 1 + self.rows(name)

    def _noisy(self, name: str, centres: Tensor) -> Tensor:
        noise = self._noise.get(name)
        return centres if noise is None else centres + noise * self.draw.sigmas[name]

    def record(self, name: str, by_row: bool) -> None:
        """Note whether a site was used by row, and raise if others of its draw were not."""
        if name in self._gains and self.draw.index.shape[-1] > 1:
            return  # MixedGains have to agree only where all layers draw together.
        if self._by_row.setdefault(self.slots[name].start, by_row) != by_row:
            raise ValueError(
                f"The site {name!r} shares its component with other weights, but not all their "
                "layers can take one for each example. That needs a normalisation, linear or "
                "convolution layer with the batch first. Pass per_example=False to the guide."
            )
