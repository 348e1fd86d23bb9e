"""What a guide holds besides its distribution, and how that enters its ``state_dict``."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from .._core.foreign import (
    buffer_table,
    parameter_table,
    stored_params,
)
from .._core.tensors import json_of, json_tensor
from .._program.calling import lifted_in
from .._program.record import Provenance, record_of
from ..network.fingerprint import GUIDE, NETWORK, Fingerprint, fitted_tensors, site_copies
from ..network.gains import split_factor
from ..network.runner import Runner
from ..posterior.whitening import PREFIX
from .components import Components, Resampled, unescape
from .mixture import Mixture
from .start import Start
from .whitened import WhitenedComponents

POINT_SIGMA = 1e-6
MIXTURE_COMPONENTS, POSTERIOR_COMPONENTS = 5, 64
_MOST_COMPONENTS = 512
_SPREAD_TENSORS = ("gain_sigma", "mixing")


@dataclass(eq=False)
class GuideState:
    """A guide's components, with what it has learned of its model.

    ``param_names`` are the model's ``pyro.param``s, and ``loaded_params`` await their creation.

    ``loose_buffers`` says that the model is a function which runs a module with buffers, and
    ``given_plates`` are those of latents whose subsample the model chooses itself. A guide
    ``is_automatic`` while its model, or a file, decides whether it is a posterior. One that the
    package makes for its own use never ``heeds_store``, where a user's fit may be waiting.

    ``untrained`` is the means as they started. It ``lacks_sites`` while some loaded latents have
    not been seen in a run.
    """

    components: Components
    start: Start
    prefix: str
    param_names: list[str] = field(default_factory=list)
    loaded_params: dict[str, Tensor] = field(default_factory=dict)
    loose_buffers: bool = False
    given_plates: tuple[str, ...] = ()
    real_supports: bool = False
    is_automatic: bool = False
    chosen_count: int | None = None
    heeds_store: bool = True
    prior_scales: dict[str, float] = field(default_factory=dict)
    _statistics: tuple[dict[str, Tensor], Fingerprint] | None = None
    untrained: Fingerprint | None = None
    lacks_sites: bool = False

    def become(self, guide: AutoGuide, posterior: bool, count: int | None) -> None:
        """Start again with no means: as a posterior, or as the mixture with a fixed σ."""
        if count is None:
            count = POSTERIOR_COMPONENTS if posterior else MIXTURE_COMPONENTS
        mixture = Mixture(count, None, 1.0 if posterior else POINT_SIGMA)
        if posterior and count > _MOST_COMPONENTS:
            raise ValueError(
                f"A posterior takes at most {_MOST_COMPONENTS} components, not {count:,}."
            )
        table, buffers = parameter_table(guide), buffer_table(guide)
        for key in (*self.components.keys.values(), *self.components.local_parameters()):
            del table[key]
        for key in [key for key in buffers if key.startswith(PREFIX)]:
            del buffers[key]
        self.components = Components(table, mixture, "layer", "component", False, None)
        if posterior:
            self.components = WhitenedComponents(
                table,
                mixture,
                "joint",
                "mixture",
                False,
                False,
                buffers=buffers,
                start_scale=self.start.scale,
            )
            self.start = replace(self.start, sites="all", spread=0.0, gains=None, coupling="joint")
        guide.prototype_trace = None

    def caveat(self) -> str | None:
        """Why the guide's spread should not be read as a posterior's, if that is known."""
        unseen = {} if self.components.sites else dict.fromkeys(self.components.patch, 1.0)
        return self.components.caveat(self.prior_scales | unseen)

    def is_set_up(self, guide: AutoGuide) -> bool:
        return guide.prototype_trace is not None and not self.lacks_sites

    def restore_params(self, guide: AutoGuide) -> None:
        names = [name for name in self.loaded_params if name in stored_params()]
        if names:
            record_of(guide).params.adopt({name: self.loaded_params.pop(name) for name in names})

    def is_declared(self) -> bool:
        return any(f"{self.prefix}.{name}" in stored_params() for name in self.components.keys)

    def note_untrained(self) -> None:
        self.untrained = Fingerprint.of(self.components.learned())

    def statistics(self, guide: AutoGuide) -> dict[str, Tensor]:
        """Each component's own running statistics [K, ...], unless training has outdated them."""
        if self._statistics is None:
            return {}
        tables, fingerprint = self._statistics
        if fingerprint.changed(fitted_tensors(_runner_of(guide), self.components.learned())):
            return {}
        return {name: table.to(self.components.like) for name, table in tables.items()}

    def keep_statistics(self, guide: AutoGuide, tables: dict[str, Tensor]) -> None:
        """Keep running statistics that have been measured under the weights as they are now."""
        runner = _runner_of(guide)
        tensors = fitted_tensors(runner, self.components.learned())
        # They do not depend on the output layers, which training keeps in other units.
        outputs = {
            owner + name
            for name in (*runner.points, *self.components.keys)
            for owner in (NETWORK, GUIDE)
            if name.rpartition(".")[0] in runner.site_map.output_layers
        }
        self._statistics = tables, Fingerprint.of(tensors, outputs | site_copies(runner))

    def extras(self, guide: AutoGuide) -> dict[str, Tensor]:
        """The entries of ``state_dict`` that are not parameters."""
        entries = {f"statistics.{name}": table for name, table in self.statistics(guide).items()}
        if entries and self._statistics is not None:
            entries["fingerprint"] = json_tensor(self._statistics[1].entries)
        for name, sigma in self.components.sigmas.items():
            entries[f"sigma.{name}"] = torch.tensor(sigma, dtype=torch.float64, device="cpu")
        for name in _SPREAD_TENSORS:
            if (tensor := getattr(self.components, name)) is not None:
                entries[name] = tensor.clone()
        entries |= self.components.extra_state()
        record = record_of(guide)
        if record.columns.known or record.rows.local or record.rows.summed:
            entries["data"] = json_tensor([record.columns.known, asdict(record.rows)])
        if record.heads:
            entries["temperatures"] = json_tensor(record.temperatures())
        if self.components.resampled is not None:
            entries["resampling"] = torch.tensor(self.components.resampled)
        return {"weights": self.components.mixture.weights.clone(), **entries}

    def load(self, guide: AutoGuide, state: Mapping[str, Tensor]) -> list[str]:
        """Take those entries and return their keys. Torch then loads the means."""
        if "kind" in state and (kind := json_of(state["kind"])) != self.components.kind:
            raise ValueError(
                f"This is the state of a guide from {kind.rpartition('.')[2]}, which another "
                "guide cannot take. Use pyro_empatch.save and load, which rebuild it."
            )
        means = {unescape(key): value for key, value in state.items() if key.startswith("[")}
        if means:
            self.conform(guide, f"{PREFIX}loc" in state, max(map(len, means.values())))
        components, mixture = self.components, self.components.mixture
        if means and not components.keys:  # A hand-written model that has not run yet.
            most = max(map(len, means.values()))
            components.adopt(means, [name for name, value in means.items() if len(value) == most])
        elif means and self._differs_by_factors(means):
            whole = [k for k, site_means in means.items() if len(site_means) > 1 or split_factor(k)]
            chosen = [k for k in (*components.patch, *components.shared) if k not in whole]
            components.shared = [name for name in chosen if not split_factor(name)]
            components.adopt(means, whole)
        if means:
            components.load_extra_state(state)
        if "weights" in state:
            components.mixture = Mixture(mixture.num_components, state["weights"], mixture.sigma)
        tables = [key for key in state if key.startswith("statistics.")]
        sigmas = [key for key in state if key.startswith("sigma.")]
        if means:
            components.sigmas = {key.partition(".")[2]: float(state[key]) for key in sigmas}
            for name in _SPREAD_TENSORS:
                setattr(components, name, state[name].clone() if name in state else None)
            statistics = {key.partition(".")[2]: state[key].clone() for key in tables}
            fingerprint = Fingerprint.of({GUIDE + name: means[name] for name in means})
            if "fingerprint" in state:
                fingerprint = Fingerprint(json_of(state["fingerprint"]))
            self._statistics = (statistics, fingerprint) if statistics else None
            seed, bootstrap = state["resampling"].tolist() if "resampling" in state else (None, 0)
            components.resampled = None if seed is None else Resampled(seed, bool(bootstrap))
        if "temperatures" in state:
            record_of(guide).take_temperatures(json_of(state["temperatures"]))
        if "data" in state:
            record, (columns, rows) = record_of(guide), json_of(state["data"])
            record.columns.known, record.rows = columns, Provenance(**rows)
        return [
            *tables,
            *sigmas,
            *state.keys()
            & {
                "weights",
                "kind",
                "data",
                "fingerprint",
                "temperatures",
                "resampling",
                *_SPREAD_TENSORS,
            },
        ]

    def conform(self, guide: AutoGuide, posterior: bool, count: int) -> None:
        """Let an automatic guide be of the kind that is about to be loaded."""
        now = (
            isinstance(self.components, WhitenedComponents),
            self.components.mixture.num_components,
        )
        if self.is_automatic and now != (posterior, count := self.chosen_count or count):
            self.become(guide, posterior, count)

    def _differs_by_factors(self, means: Mapping[str, Tensor]) -> bool:
        """Whether these are a like guide's, with other factors or none."""
        odd = means.keys() ^ self.components.keys.keys()
        return bool(odd) and all(map(split_factor, odd))


def _runner_of(guide: AutoGuide) -> Runner:
    """The network of a guide's lifted model, or the copy that it keeps while another trains it."""
    model = lifted_in(record_of(guide).ownership.kept or guide.model)
    assert model is not None
    return model.bind()
