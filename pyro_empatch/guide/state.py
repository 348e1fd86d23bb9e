"""What a guide holds besides its distribution: its set-up, and what goes with its means."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from .._core.batches import Arguments
from .._core.foreign import buffer_table, parameter_table, set_prototype, stored_params
from .._core.processes import GLOBAL_STATE, seeded
from .._core.tensors import Keywords, json_of, json_tensor, tensors_in
from .._program.calling import Model, lifted_in, placement_of
from .._program.direct import program_of
from .._program.record import Provenance, record_of
from .._program.site import Site
from ..network.fingerprint import GUIDE, NETWORK, Fingerprint, fitted_tensors, site_copies
from ..network.gains import split_factor
from ..network.runner import Runner
from ..network.store import declare
from ..posterior.whitening import PREFIX
from .components import Components, Resampled, factor_site, unescape
from .inspection import InitLoc, Inspection, describe, inspect_model
from .mixture import Mixture
from .start import Start, check_init_names, prior_scales, size_of, start_value
from .whitened import WhitenedComponents

POINT_SIGMA = 1e-6
MIXTURE_COMPONENTS, POSTERIOR_COMPONENTS = 5, 64
_MOST_LATENTS, _MOST_COMPONENTS = 100_000, 512
_SPREAD_TENSORS = ("gain_sigma", "mixing")


@dataclass(eq=False)
class GuideState:
    """A guide's components, with what it has learned of its model.

    ``param_names`` are the model's ``pyro.param``s, and ``loaded_params`` await their creation.

    ``loose_buffers`` says that the model is a function which runs a module with buffers, and
    ``given_plates`` are those of latents whose subsample the model chooses itself. A guide
    ``is_automatic`` while its model, or a file, decides whether it is a posterior.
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
    prior_scales: dict[str, float] = field(default_factory=dict)
    _statistics: tuple[dict[str, Tensor], Fingerprint] | None = None

    def prepare(self, guide: AutoGuide, args: Arguments, kwargs: Keywords) -> Components:
        """The components, ready for a step."""
        self.set_up(guide, args, kwargs)
        components = self.components
        is_scored = poutine.get_mask() is not False
        if is_scored and isinstance(components, WhitenedComponents) and not components.is_whitened:
            with torch.no_grad():
                start = partial(start_value, None)
                inspection = inspect_model(guide.model, start, args, kwargs, components.keys)
            if inspection.complete:
                components.find_start(program_of(guide.model), args, kwargs)
        self.declare(guide)
        components.advance()
        return components

    def become(
        self, guide: AutoGuide, posterior: bool, count: int | None, init: InitLoc | None = None
    ) -> None:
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
                table, mixture, "joint", "mixture", False, False, buffers=buffers
            )
            self.start = Start("all", init, 0.0, coupling="joint")
        guide.prototype_trace = None

    def caveat(self) -> str | None:
        """Why the guide's spread should not be read as a posterior's, if that is known."""
        unseen = {} if self.components.sites else dict.fromkeys(self.components.patch, 1.0)
        return self.components.caveat(self.prior_scales | unseen)

    def set_up(self, guide: AutoGuide, args: Arguments, kwargs: Keywords) -> None:
        """Run the model once to find its latents, unless that has been done."""
        with GLOBAL_STATE:
            if guide.prototype_trace is not None:
                return
            components, init = self.components, self.start.init_loc_fn
            with torch.inference_mode(False), torch.no_grad():
                known = components.keys or None
                inspection = inspect_model(
                    guide.model, partial(start_value, init), args, kwargs, known
                )
                if not inspection.nodes:
                    raise ValueError("The model has no latent sample site for the guide to fit.")
                check_init_names(init, inspection.names)
                self.is_automatic &= not inspection.in_modules
                if self.is_automatic and not known:
                    self.become(guide, True, self.chosen_count)
                    components = self.components
                if isinstance(components, WhitenedComponents):
                    _check_size(inspection)
                    inspection = _in_double(guide.model, inspection, args, kwargs) or inspection
                points = components.mixture.sigma == 0
                sites = {name: describe(node, points) for name, node in inspection.nodes.items()}
                with seeded(0):
                    self.prior_scales = prior_scales(sites, inspection.nodes)
                if not known:
                    self.start.fill(components, guide.model, sites, inspection.nodes)
                for name, means in components.learned().items():
                    if name not in sites and split_factor(name):
                        sites[name] = factor_site(name, means.shape[1:])
                _check_loaded(components.learned(), sites)
            components.describe(sites)
            self.real_supports = all(site.transform is None for site in sites.values())
            self.param_names, self.loose_buffers = inspection.param_names, inspection.loose_buffers
            self.start, self.given_plates = Start(), inspection.given_plates
            if not known and lifted_in(guide.model) is None:
                record_of(guide).rows = inspection.rows
            self.restore_params(guide)
            set_prototype(guide, inspection.nodes)

    def restore_params(self, guide: AutoGuide) -> None:
        names = [name for name in self.loaded_params if name in stored_params()]
        if names:
            record_of(guide).params.adopt({name: self.loaded_params.pop(name) for name in names})

    def declare(self, guide: AutoGuide) -> None:
        """Follow a lifted network's device and type, and show the means to Pyro."""
        if (model := lifted_in(guide.model)) is not None:
            placement_of(model).precise.adopt(guide, self.components.like)
            sites = self.components.sites.items()
            model.site_map.factors |= {k: s.shape for k, s in sites if s.role == "factor"}
        declare(guide, self.prefix, self.components.learned() | self.components.local_parameters())

    def is_declared(self) -> bool:
        return any(f"{self.prefix}.{name}" in stored_params() for name in self.components.keys)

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
        if record.columns.known or record.rows.local:
            entries["data"] = json_tensor([record.columns.known, asdict(record.rows)])
        if record.heads:
            entries["temperatures"] = json_tensor(record.temperatures())
        if self.components.resampled is not None:
            entries["resampling"] = torch.tensor(self.components.resampled)
        return {"weights": self.components.mixture.weights.clone(), **entries}

    def load(self, guide: AutoGuide, state: Mapping[str, Tensor]) -> list[str]:
        """Take those entries and return their keys. Torch then loads the means."""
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
            & {"weights", "data", "fingerprint", "temperatures", "resampling", *_SPREAD_TENSORS},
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


def _check_size(inspection: Inspection) -> None:
    size = sum(size_of(describe(node)) for node in inspection.nodes.values())
    if size > _MOST_LATENTS:
        raise ValueError(
            f"The model has {size:,} latent scalars, and a posterior takes at most "
            f"{_MOST_LATENTS:,}. Give the local ones to another guide in an AutoGuideList, or "
            f"pass sigma= for a fixed scale."
        )


def _in_double(
    model: Model, inspection: Inspection, args: Arguments, kwargs: Keywords
) -> Inspection | None:
    """The run with its latents in double precision, if all the data are and the model allows it."""
    kinds = {t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()}
    if kinds == {torch.float64} and not inspection.in_modules:
        with suppress(RuntimeError, KeyError):
            return inspect_model(
                model,
                lambda n: inspection.nodes[n["name"]]["value"].double(),
                args,
                kwargs,
                inspection.nodes,
            )
    return None


def _check_loaded(means: Mapping[str, Tensor], sites: Mapping[str, Site]) -> None:
    for name in means.keys() | sites.keys():
        saved = tuple(means[name].shape[1:]) if name in means else "nothing"
        wanted = sites[name].shape if name in sites else "nothing"
        if saved != wanted:
            raise ValueError(
                f"The loaded state does not fit the model: for the site {name!r} it holds "
                f"{saved}, and the model needs {wanted}. Load it into the model it came from."
            )


def _runner_of(guide: AutoGuide) -> Runner:
    """The network of a guide's lifted model, or the copy that it keeps while another trains it."""
    model = lifted_in(record_of(guide).ownership.kept or guide.model)
    assert model is not None
    return model.bind()
