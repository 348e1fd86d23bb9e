"""``Export``: run a model on a fit's draws or on its prior, and fill ArviZ's groups with arrays."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.tensors import Keywords, require_memory, tensors_in
from .._program.batching import Variables, run_together
from .._program.direct import program_of
from .._program.program import Sample
from ..network.layers import has_own_sites
from ..network.selection import Sites, Weight, select_sites
from ..prediction.fit import Fit
from .groups import to_numpy
from .outcome import Outcome, run_draw
from .priors import prior_fit

FEWEST_DISTINCT = 100
Arrays = dict[str, np.ndarray]


@dataclass
class Export:
    """The ``groups`` of up to ``count`` draws of a ``fit``, with room for so many ``copies``.

    ``first`` is the first draw's outcome, and ``chosen`` the ``sites`` among its latents.
    ``distinct`` has the different draws, until they are enough for ``az.loo``.
    """

    fit: Fit
    args: Arguments
    kwargs: Keywords
    count: int
    batch_size: int
    sites: Sites | None
    copies: int
    groups: dict[str, Arrays] = field(default_factory=lambda: defaultdict(dict))
    first: Outcome = field(default_factory=Outcome)
    chosen: list[str] | None = None
    distinct: set[object] = field(default_factory=set)

    def add_posterior(
        self,
        samples: Iterator[Sample],
        new: Arguments | None,
        log_likelihood: bool,
        log_prior: bool,
    ) -> list[str]:
        """Add the groups that come from the fit's draws, and return the latents' names."""

        def run(sample: Sample) -> Variables:
            outcome, chosen = self._run(sample, log_likelihood)
            variables = {
                "posterior": _among(outcome.latent, chosen),
                "posterior_predictive": outcome.simulated,
                "log_prior": _among(outcome.log_prior, chosen if log_prior else ()),
                "log_likelihood": outcome.log_likelihood if log_likelihood else {},
            }
            if new is not None:
                at_new = run_draw(sample, new, {}, self.batch_size, scores=False)
                variables["predictions"] = at_new.simulated | _among(at_new.deterministic, chosen)
            return variables

        def with_stats(chunk: Sequence[Sample], variables: Variables) -> Variables:
            for sample in chunk:
                if len(self.distinct) < FEWEST_DISTINCT:
                    self.distinct.add(_identity(sample))
            stats = [{**_choices(sample), **sample.stats} for sample in chunk]
            stacked = {name: torch.stack([of_draw[name] for of_draw in stats]) for name in stats[0]}
            return variables | {"sample_stats": stacked}

        self._store(
            (len(chunk), with_stats(chunk, stacked))
            for chunk, stacked in run_together(run, samples)
        )
        return [name for name in self.first.latent if name not in self.first.deterministic]

    def add_prior(self, latents: Collection[str], seed: int) -> None:
        prior = prior_fit(self.fit.model, latents, self.fit.record.params)
        program = program_of(prior.model, prior.record)

        def run(blank: Sample) -> Variables:
            sample = prior.traced(prior.guide, program, 1.0, blank.seed, self.args, self.kwargs)
            outcome, chosen = self._run(sample, False)
            # Gains are sites only where a guide supplies them.
            return {"prior": _among(outcome.latent, chosen), "prior_predictive": outcome.simulated}

        blanks = (Sample(program, {}, 1.0, seed + number, ()) for number in range(self.count))
        self._store((len(chunk), variables) for chunk, variables in run_together(run, blanks))

    def _run(self, sample: Sample, scores: bool) -> tuple[Outcome, list[str]]:
        outcome = run_draw(sample, self.args, self.kwargs, self.batch_size, scores=scores)
        if self.chosen is None:
            self.first, self.chosen = outcome, _posterior_sites(self.fit, self.sites, outcome)
        return outcome, self.chosen

    def _store(self, chunks: Iterable[tuple[int, Variables]]) -> None:
        filled, done = defaultdict[str, Arrays](dict), 0
        for size, variables in chunks:
            if not done and not self.groups:
                _require_room(variables, self.count * self.copies)
            for group, tensors in variables.items():
                for name, tensor in tensors.items():
                    array = to_numpy(tensor)
                    if not done:
                        filled[group][name] = np.empty((self.count, *array.shape[1:]), array.dtype)
                    filled[group][name][done : done + size] = array
            done += size
        for group, arrays in filled.items():  # Stored samples may be fewer than were asked for.
            self.groups[group] = {name: array[:done] for name, array in arrays.items()}


def _among(tensors: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
    return {name: tensors[name] for name in names if name in tensors}


def _posterior_sites(fit: Fit, sites: Sites | None, outcome: Outcome) -> list[str]:
    candidates: dict[str, Weight | None] = dict.fromkeys(outcome.latent)
    runner, components = fit.lifted and fit.lifted.bind(), fit.members[0].components
    if runner:
        candidates |= {
            name: runner.weight(name) for name in runner.site_map.shapes if name in candidates
        }
    if sites is not None:
        return [] if sites in ([], ()) else select_sites(sites, candidates)
    if runner and not has_own_sites(runner.net):
        if components is not None and components.mixture.num_components > 1:
            return [
                name for name in components.keys if name in (*components.patch, *components.shared)
            ]
        if not runner.points and runner.site_map.output_layers:
            return select_sites("patch", candidates)
    return list(candidates)


def _choices(sample: Sample) -> dict[str, Tensor]:
    """Which fit of an ensemble, or which components of a mixture, made the draw."""
    if sample.member is not None:
        return {"component": torch.tensor(sample.member, dtype=torch.int32)}
    return {} if sample.index is None else {"component": sample.index.int().squeeze(0)}


def _identity(sample: Sample) -> object:
    """The same for two draws that are the same network, but for negligible noise."""
    if sample.index is not None and sample.is_point:
        return sample.member, hash(to_numpy(sample.index).tobytes())
    return sample.member, tuple(float(value.double().sum()) for value in sample.values.values())


def _require_room(variables: dict[str, dict[str, Tensor]], num_samples: int) -> None:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(variables))
    require_memory(
        size * num_samples,
        f"The export of {num_samples:,} draws",
        "Lower num_samples, choose fewer sites (sites=[] for none), or pass fewer rows.",
    )
