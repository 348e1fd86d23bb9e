"""Stored samples and ensembles as fits, and the one place that tells the kinds apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._data import Arguments, Data, seeded
from .._family import Mixture, stratified
from .._guide import EnsemblePatchGuide, GuideEnsemble
from .._model import Model
from .fit import Fit, Plan, Source, Stream
from .mixture import MixtureFit
from .running import Predictor, Sample


def resolve(model: Model | None, guide: Source) -> Fit:
    """The fit of ``guide``, with its own model if none is given."""
    if isinstance(guide, GuideEnsemble):
        return EnsembleFit(guide.members[0][0] if model is None else model, guide)
    if model is None and (model := getattr(getattr(guide, "kernel", guide), "model", None)) is None:
        raise TypeError(f"A {type(guide).__name__} does not know its model. Pass (model, fit).")
    if isinstance(guide, EnsemblePatchGuide):
        return MixtureFit(model, guide)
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
        return min(map(len, self._stored().values())) if export else super().usual_draws()

    def samples(
        self, plan: Plan, predictor: Predictor, args: Arguments, kwargs: Data
    ) -> Iterator[Sample]:
        stored, chains = self._stored(), self.num_chains
        total = min(map(len, stored.values()))
        count, diverged = min(total, plan.count), None if plan.exact else self._diverged(total)
        if not plan.exact and count > chains:  # As many from each chain.
            count -= count % chains
        for number in range(count):
            row = number * total // count
            values = {name: draws[row] for name, draws in stored.items()}
            stats = {} if diverged is None else {"diverging": diverged[row]}
            yield Sample(
                predictor, values, 1 / count, plan.seed + number, tuple(values), stats=stats
            )

    def _diverged(self, total: int) -> Tensor | None:
        """For each draw of NUTS or HMC. Pyro's diagnostics need four draws a chain."""
        known = hasattr(self.guide, "diagnostics") and total >= 4 * self.num_chains
        chains = self.guide.diagnostics().get("divergences") if known else None
        if chains is None:
            return None
        rows = torch.arange(total // self.num_chains)
        return torch.cat([torch.isin(rows, torch.tensor(own)) for own in chains.values()])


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
        streams = {
            i: member.stream(replace(plan, count=counts[i], seed=plan.seed + (i + 1) * plan.count))
            for i, member in enumerate(self.members)
            if counts[i]
        }
        return lambda args, kwargs: (
            replace(sample, weight=sample.weight * weights[i], member=i)
            for i, stream in streams.items()
            for sample in stream(args, kwargs)
        )
