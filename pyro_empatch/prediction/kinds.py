"""Stored samples and ensembles as fits, and the one place that tells every kind apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import seeded
from .._core.tensors import Data
from .._family.mixture import Mixture, stratified
from .._family.scales import ScaledComponents
from .._program.calling import Model
from .._program.program import Program, Sample
from .._program.record import record_of
from ..guide.ensemble import GuideEnsemble
from ..guide.guide import EnsemblePatchGuide
from .fit import Fit, Source, Stream
from .mixtures import MixtureFit, RetrofitFit
from .plan import (
    Plan,
)


def resolve(model: Model | None, guide: Source, *, to_change: bool = False) -> Fit:
    """The fit of ``guide``, with its own model if none is given.

    A fit that is about ``to_change`` takes over its network from any other guide.
    """
    if isinstance(guide, GuideEnsemble):
        for pair in guide.members if to_change else ():
            resolve(*pair, to_change=True)
        return EnsembleFit(guide.members[0][0] if model is None else model, guide)
    if model is None and (model := getattr(getattr(guide, "kernel", guide), "model", None)) is None:
        raise TypeError(f"A {type(guide).__name__} does not know its model. Pass (model, fit).")
    if to_change:
        record_of(guide).take_network(model)
    model = record_of(guide).model_of(model, guide)
    if isinstance(guide, EnsemblePatchGuide):
        scaled = isinstance(guide.state.components, ScaledComponents)
        return (RetrofitFit if scaled else MixtureFit)(model, guide)
    stored = isinstance(guide, Mapping) or hasattr(guide, "get_samples")
    return StoredFit(model, guide) if stored else Fit(model, guide)


class StoredFit(Fit):
    """A finished ``MCMC``, or a mapping of samples."""

    def _stored(self) -> Mapping[str, Tensor]:
        return self.guide if isinstance(self.guide, Mapping) else self.guide.get_samples()

    def learned(self) -> set[Tensor]:
        return set(self._stored().values())

    @property
    def num_chains(self) -> int:
        return getattr(self.guide, "num_chains", 1)

    def usual_draws(self, *, export: bool = False) -> int:
        return min(map(len, self._stored().values())) if export else 30 if self.lifted else 512

    def samples(
        self, plan: Plan, program: Program, args: Arguments, kwargs: Data
    ) -> Iterator[Sample]:
        stored, chains = self._stored(), self.num_chains
        total = min(map(len, stored.values()))
        count, stats = min(total, plan.count), {} if plan.exact else self._stats(total)
        if not plan.exact and count > chains:  # As many from each chain.
            count -= count % chains
        for number in range(count):
            row = number * total // count
            values = {name: draws[row] for name, draws in stored.items()}
            noted = {name: each[row] for name, each in stats.items()}
            yield Sample(program, values, 1 / count, plan.seed + number, tuple(values), stats=noted)

    def caveat(self) -> str | None:
        return getattr(self.guide, "problem", None)

    def _stats(self, total: int) -> dict[str, Tensor]:
        """What the sampler noted of each draw. Pyro's diagnostics need four draws a chain."""
        if hasattr(self.guide, "sample_stats"):
            return {name: each.flatten() for name, each in self.guide.sample_stats.items()}
        known = hasattr(self.guide, "diagnostics") and total >= 4 * self.num_chains
        chains = self.guide.diagnostics().get("divergences") if known else None
        if chains is None:
            return {}
        rows = torch.arange(total // self.num_chains)
        return {
            "diverging": torch.cat(
                [torch.isin(rows, torch.tensor(each)) for each in chains.values()]
            )
        }


class EnsembleFit(Fit):
    @property
    def members(self) -> Sequence[Fit]:
        return [resolve(*pair) for pair in self.guide.members]

    @property
    def member_weights(self) -> Tensor:
        return self.guide.weights

    def learned(self) -> set[Tensor]:
        return {tensor for member in self.members for tensor in member.learned()}

    def usual_draws(self, *, export: bool = False) -> int:
        each = [member.usual_draws(export=export) for member in self.members]
        return max(each) if export else max(30, *each)

    def alternatives(self) -> list[tuple[Fit, int | None]]:
        return [(member, None) for member in self.members]

    def reweighted(self, weights: Tensor) -> Source:
        return GuideEnsemble(list(self.guide.members), weights)

    def stream(self, plan: Plan) -> Stream:
        weights = self.member_weights.tolist()
        if plan.exact:  # Every member takes part, with its exact weight.
            counts = [math.ceil(plan.count * weight) for weight in weights]
        else:
            with seeded(plan.seed):
                picks = Mixture(len(weights), weights, 0).pick(
                    stratified(plan.count, 1, torch.device("cpu"))[:, 0]
                )
            counts = picks.bincount(minlength=len(weights)).tolist()
            weights = [count / plan.count for count in counts]
        first = next(i for i, count in enumerate(counts) if count)  # It says what is familiar.
        streams = {
            i: member.stream(
                replace(
                    plan,
                    count=counts[i],
                    seed=plan.seed + (i + 1) * plan.count,
                    unfamiliarity=plan.unfamiliarity and i == first,
                )
            )
            for i, member in enumerate(self.members)
            if counts[i]
        }
        return lambda args, kwargs: (
            replace(sample, weight=sample.weight * weights[i], member=i)
            for i, stream in streams.items()
            for sample in stream(args, kwargs)
        )
