"""Weighted draws from any guide: the same ones for every batch, without holding them all."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from .._data.seeding import seeded
from .._data.tensors import is_count
from .._family.coupling import stratified
from .._family.mixture import Mixture
from ..guide import EnsemblePatchGuide, GuideEnsemble
from ..network import LiftedModel
from ..network._calling import Model
from ..network._sharing import warn_if_refitted

DEFAULT_SAMPLES = 30
_PLAN_SIZE = 2**22
_CACHE_SIZE = 2**22


@dataclass(frozen=True)
class Sample:
    """One draw of the latents. ``seed`` serves any randomness left in the model."""

    model: Model
    values: Mapping[str, Tensor]
    weight: float
    seed: int
    index: Tensor | None = None
    member: int | None = None
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    varying: tuple[str, ...] = ()
    trace: Any = None


def runs_directly(model: Model) -> bool:
    """Whether the model's network can be run on given weights without Pyro's handlers."""
    return isinstance(model, LiftedModel) and not model._has_own_sites


def members_of(model: Model, guide: Any) -> list[tuple[Model, Any]]:
    return guide.members if isinstance(guide, GuideEnsemble) else [(model, guide)]


class Draws:
    """Draws from a guide, an ensemble, an ``MCMC`` run or a mapping of samples.

    :param exact: allow fewer, unequally weighted draws where that is exact or better balanced.
    :param component: draw only this component.
    """

    def __init__(
        self,
        model: Model,
        guide: Any,
        num_samples: int | None,
        seed: int,
        *,
        exact: bool = True,
        balanced: bool = True,
        component: int | None = None,
    ) -> None:
        count = DEFAULT_SAMPLES if num_samples is None else num_samples
        if not is_count(count):
            raise ValueError(f"num_samples must be a whole number, at least 1, not {count!r}.")
        self.model, self.guide, self.count, self.seed = model, guide, int(count), seed
        self.exact, self.balanced, self.component = exact, balanced, component
        self._cache: list[Sample] | None = None
        self._members = self._share_out() if isinstance(guide, GuideEnsemble) else []
        warn_if_refitted(model, guide)

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[Sample]:
        """The draws, given the model's arguments for one batch."""
        if isinstance(self.guide, GuideEnsemble):
            for member, weight, draws in self._members:
                for sample in draws(*args, **kwargs):
                    yield replace(sample, weight=sample.weight * weight, member=member)
            return
        if self._cache is not None:
            yield from self._cache
            return
        kept: list[Sample] | None = None
        if runs_directly(self.model) and isinstance(self.guide, EnsemblePatchGuide):
            kept = []
        for sample in self._fresh(args, kwargs):
            if kept is not None:
                size = sum(value.numel() for value in sample.values.values())
                kept.append(sample)
                kept = kept if size * len(kept) <= _CACHE_SIZE else None
            yield sample
        self._cache = kept

    def _share_out(self) -> list[tuple[int, float, "Draws"]]:
        weights = self.guide.weights.tolist()
        if self.exact:  # Every member takes part, with its exact weight.
            counts = [math.ceil(self.count * weight) for weight in weights]
        else:
            with seeded(self.seed):
                picks = Mixture(len(weights), weights, 0).pick(stratified(self.count, 1)[:, 0])
            counts = picks.bincount(minlength=len(weights)).tolist()
            weights = [count / self.count for count in counts]
        options: dict[str, Any] = {"exact": self.exact, "balanced": self.balanced}
        return [
            (
                i,
                weights[i],
                Draws(model, guide, counts[i], self.seed + (i + 1) * self.count, **options),
            )
            for i, (model, guide) in enumerate(self.guide.members)
            if counts[i]
        ]

    def _fresh(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Sample]:
        guide = self.guide
        if isinstance(guide, Mapping) or hasattr(guide, "get_samples"):
            yield from self._stored(guide if isinstance(guide, Mapping) else guide.get_samples())
        elif isinstance(guide, EnsemblePatchGuide):
            guide._prepare(*args, **kwargs)
            for number, (index, weight) in enumerate(self._plan()):
                yield self._from_mixture(index, weight, self.seed + number, args, kwargs)
        else:
            if getattr(guide, "prototype_trace", True) is None:
                # Set-up uses random numbers that later batches skip, and must not see a missing y.
                with seeded(self.seed), poutine.block(), torch.inference_mode(False):
                    guide(None) if runs_directly(self.model) else guide(*args, **kwargs)
            for number in range(self.count):
                yield self._traced(guide, 1 / self.count, self.seed + number, args, kwargs)

    def _stored(self, samples: Mapping[str, Tensor]) -> Iterator[Sample]:
        total = min(len(values) for values in samples.values())
        count = min(total, self.count)
        for number in range(count):
            values = {name: draws[number * total // count] for name, draws in samples.items()}
            yield Sample(self.model, values, 1 / count, self.seed + number, varying=tuple(values))

    def _traced(
        self, guide: Any, weight: float, seed: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Sample:
        with seeded(seed), poutine.block(), poutine.mask(mask=False):
            trace = poutine.trace(guide).get_trace(*args, **kwargs)
        values = {
            name: node["value"]
            for name, node in poutine.util.prune_subsample_sites(trace).iter_stochastic_nodes()
            if not node["infer"].get("is_auxiliary")
        }
        return Sample(self.model, values, weight, seed, varying=tuple(values), trace=trace)

    def _from_mixture(
        self, index: Tensor, weight: float, seed: int, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Sample:
        guide = self.guide
        points = self.exact and guide._mixture.is_atomic
        if not runs_directly(self.model):
            with guide._choosing(index, noisy=not points):
                sample = self._traced(guide, weight, seed, args, kwargs)
        elif points:
            values = guide._draw(index, noisy=False).values
            sample = Sample(self.model, values, weight, seed, varying=tuple(guide._patch))
        else:
            with seeded(seed):
                values = guide._draw(index).values
            sample = Sample(self.model, values, weight, seed, varying=tuple(values))
        statistics = {name: rows[index][0] for name, rows in guide._statistics.items()}
        return replace(sample, index=index, statistics=statistics)

    def _plan(self) -> Iterator[tuple[Tensor, float]]:
        """Each draw's components and weight."""
        mixture, slots = self.guide._mixture, self.guide._num_slots
        device = next(self.guide.parameters()).device
        points = self.exact and mixture.is_atomic
        weights = mixture.weights.tolist()
        used = [k for k, weight in enumerate(weights) if weight > 0]
        if self.component is not None:
            count = 1 if points else self.count
            yield from [(torch.full((slots,), self.component, device=device), 1 / count)] * count
        elif points and slots * math.log(len(used)) <= math.log(self.count) + 1e-9:
            for choice in itertools.product(used, repeat=slots if len(used) > 1 else 1):
                index = torch.tensor(choice, device=device).expand(slots)
                yield index, math.prod(weights[k] for k in choice)
        else:
            generator = torch.Generator().manual_seed(self.seed)
            block = len(used) * min(max(1, _PLAN_SIZE // (slots * len(used))), 1000)
            for start in range(0, self.count, block):
                size = min(block, self.count - start)
                uniform = torch.rand(size, slots, generator=generator)
                if self.balanced:  # A Latin hypercube: each slot meets each component in turn.
                    offset = torch.rand(slots, generator=generator)
                    uniform = (uniform.argsort(0) + offset) / size
                for index in mixture.pick(uniform.to(device)):
                    yield index, 1 / self.count
