"""Stored samples and ensembles as fits, and the one place that tells every kind apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import seeded
from .._core.tensors import Keywords
from .._program.arguments import Model
from .._program.program import Program, Sample
from .._program.record import record_of
from ..guide.ensemble import GuideEnsemble
from ..guide.guide import EnsemblePatchGuide
from ..guide.mixture import Mixture, stratified
from .fit import USUAL_DRAWS, Fit, Share, Source
from .mixtures import MixtureFit
from .reopening import ReopenedChains, is_export
from .request import Request

_STORED_DRAWS, _UNBOUND_ROWS = 512, 256


def resolve(model: Model | None, guide: Source, *, to_change: bool = False) -> Fit:
    """The fit of ``guide``, with its own model if none is given.

    A fit that is about ``to_change`` takes over its network from any other guide.
    """
    if guide is None:
        raise TypeError(
            "The guide is None. For draws from the prior, use to_arviz(model, None, …, prior=True)."
        )
    if is_export(guide):
        if model is None:
            raise TypeError("ArviZ's draws do not know their model. Pass (model, draws).")
        chains = ReopenedChains(guide)
        return StoredFit(chains.with_parameters(model), chains)
    if isinstance(guide, GuideEnsemble):
        if to_change:
            for pair in guide.members:
                resolve(*pair, to_change=True)
        return EnsembleFit(guide.members[0][0] if model is None else model, guide)
    if model is None and (model := getattr(getattr(guide, "kernel", guide), "model", None)) is None:
        raise TypeError(f"A {type(guide).__name__} does not know its model. Pass (model, fit).")
    if to_change:
        record_of(guide).take_network(model)
    model = record_of(guide).model_of(model, guide)
    if isinstance(guide, EnsemblePatchGuide):
        return MixtureFit(model, guide)
    stored = isinstance(guide, Mapping) or hasattr(guide, "get_samples")
    return StoredFit(model, guide) if stored else Fit(model, guide)


class StoredFit(Fit):
    """A finished ``MCMC``, or a mapping of samples."""

    def stored_samples(self) -> Mapping[str, Tensor]:
        return self.guide if isinstance(self.guide, Mapping) else self.guide.get_samples()

    def learned(self) -> set[Tensor]:
        return set(self.stored_samples().values())

    @property
    def num_chains(self) -> int:
        return getattr(self.guide, "num_chains", 1)

    def usual_draws(self, *, export: bool = False) -> int:
        if export:
            return min(map(len, self.stored_samples().values()))
        return USUAL_DRAWS if self.lifted else _STORED_DRAWS

    def samples(
        self, request: Request, program: Program, args: Arguments, kwargs: Keywords
    ) -> Iterator[Sample]:
        stored, chains = self.stored_samples(), self.num_chains
        total = min(map(len, stored.values()))
        count, stats = (
            min(total, request.count),
            self._stats(total) if request.equal_weights else {},
        )
        if request.equal_weights and count > chains:  # As many from each chain.
            count -= count % chains
        rows = torch.arange(count, device="cpu") * total // count
        for first in range(0, count, _UNBOUND_ROWS):  # Indexing each draw would take far longer.
            block = rows[first : first + _UNBOUND_ROWS]
            draws = zip(_by_row(stored, block), _by_row(stats, block), strict=True)
            for seed, (values, noted) in enumerate(draws, request.seed + first):
                yield Sample(program, values, 1 / count, seed, tuple(values), stats=noted)

    def caveat(self) -> str | None:
        return getattr(self.guide, "problem", None)

    def _stats(self, total: int) -> dict[str, Tensor]:
        """What the sampler noted of each draw. Pyro's diagnostics need four draws a chain."""
        if hasattr(self.guide, "sample_stats"):
            return {name: stat.flatten() for name, stat in self.guide.sample_stats.items()}
        known = hasattr(self.guide, "diagnostics") and total >= 4 * self.num_chains
        chains = self.guide.diagnostics().get("divergences") if known else None
        if chains is None:
            return {}
        rows = torch.arange(total // self.num_chains)
        return {
            "diverging": torch.cat(
                [torch.isin(rows, torch.tensor(divergent)) for divergent in chains.values()]
            )
        }


def _by_row(tensors: Mapping[str, Tensor], rows: Tensor) -> list[dict[str, Tensor]]:
    columns = {name: tensor[rows].unbind() for name, tensor in tensors.items()}
    return [{name: column[i] for name, column in columns.items()} for i in range(len(rows))]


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
        most = max(member.usual_draws(export=export) for member in self.members)
        return most if export else max(most, USUAL_DRAWS)

    def alternatives(self) -> list[tuple[Fit, int | None]]:
        return [(member, None) for member in self.members]

    def reweighted(self, weights: Tensor) -> Source:
        return GuideEnsemble(list(self.guide.members), weights)

    def divide(self, request: Request) -> list[Share]:
        weights, total = self.member_weights.tolist(), request.count
        if request.equal_weights:
            with seeded(request.seed):
                levels = stratified(total, 1, torch.device("cpu"))[:, 0]
            picks = Mixture(len(weights), weights, 0).pick(levels)
            counts = picks.bincount(minlength=len(weights)).tolist()
            weights = [count / total for count in counts]
        else:  # Every member takes part, with its exact weight.
            counts = [math.ceil(total * weight) for weight in weights]
        shares: list[Share] = []
        for number, member in enumerate(self.members):
            if counts[number]:
                seed = request.seed + (number + 1) * total
                scores_rows = request.unfamiliarity and not shares  # The first does so for all.
                part = replace(request, count=counts[number], seed=seed, unfamiliarity=scores_rows)
                shares.append(Share(member, part, weights[number], number))
        return shares
