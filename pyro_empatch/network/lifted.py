"""A network and a likelihood as a Pyro model."""

import warnings
from collections.abc import Collection, Mapping
from functools import partial
from typing import Protocol

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message, am_i_wrapped
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.foreign import Table, has_hooks, is_traced, stored_params, supplied_values
from .._core.frames import Columns
from .._core.targets import IGNORED, Weighted
from .._core.tensors import Data, Nest, Placement, as_tensors, check_finite, count_rows
from .hooks import RowValues
from .inputs import by_name, language_pair, network_inputs
from .likelihood import OBSERVED, OPTIONAL_BUFFERS, Likelihood, Part
from .loss import Loss, Outputs
from .ownership import Ownership, follow_guides
from .particles import Particles, Scored, split_particles
from .posthoc import PostHoc
from .prior import Prior
from .runner import Runner, SiteMap
from .selection import Weight, list_weights
from .settings import CENTRE, SETTINGS, adopt_state, check_state, state_of
from .store import declare, unique_name

POINT_PRIOR = "_point_prior"
# Keys of a site's ``infer`` dict, through which models, guides and handlers tell each other:
WEIGHT_KEY = "empatch_weight"  # the network's own weight at a latent,
DRAW_KEY = "empatch_draw"  # the ``Draw`` that a latent's value is part of,
OWNERSHIP_KEY = "empatch_ownership"  # the ``Ownership`` of the guide that drew it,
ROWS_KEY = "empatch_rows"  # and, at the observed site, each latent's ``RowDraws``.


class MixtureDraw(Protocol):
    """What a model needs of the guide's draw that it finds under ``DRAW_KEY``."""

    @property
    def statistics(self) -> Mapping[str, Tensor]:
        """The network's buffers that belong to the drawn component."""

    def for_rows(self, runner: Runner, x: Nest, y: Nest) -> RowValues | None:
        """Each row's own values, if they are to differ."""


class LiftedModel(nn.Module):
    """What ``lift`` returns. ``net`` is the user's own network, and ``site_names`` its sites."""

    def __init__(
        self,
        net: nn.Module,
        likelihood: Likelihood,
        weights: Mapping[str, Weight],
        site_names: list[str],
        output_layers: list[str],
        num_data: int,
        prior_scale: float,
        *,
        prior: Prior | None = None,
        is_usual: bool = False,
    ) -> None:
        super().__init__()
        self.net, self.likelihood, self.site_names = net, likelihood, tuple(site_names)
        self.num_data, self.training = num_data, net.training
        self.site_map = SiteMap([weights[name] for name in site_names], output_layers, is_usual)
        self.columns = Columns()
        self.posthoc: PostHoc | None = None
        self.prior = prior or Prior(prior_scale, set(), {})
        self._prefix = unique_name("LiftedModel")
        self.bind(follow=True)
        self.register_state_dict_post_hook(_add_settings)
        self.register_load_state_dict_pre_hook(_take_settings)

    @property
    def prior_scale(self) -> float:
        """The standard deviation of the normal prior. It may be set."""
        return self.prior.scale

    @prior_scale.setter
    def prior_scale(self, scale: float) -> None:
        self.prior.scale = scale

    def forget_calibration(self) -> None:
        """Drop what was measured on the last fit's weights: the temperature, and ``posthoc``."""
        self.likelihood.reset_temperature()
        self.posthoc, self.prior.scales = None, {}

    def change_owner(self) -> None:
        """Drop what was measured for the last guide, now that another takes the network over."""
        self.posthoc = None

    def set_sites(self, names: Collection[str]) -> None:
        """Make these weights the sites, in place of those that ``lift`` chose."""
        layers = self.site_map.output_layers
        chosen = [
            weight for name, weight in list_weights(self.net, layers).items() if name in names
        ]
        self.site_names, self.site_map = (
            tuple(w.name for w in chosen),
            SiteMap(chosen, layers, False),
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._prefix = unique_name("LiftedModel")

    def forward(self, x: Data, y: Data = None) -> Tensor | dict[str, Tensor] | None:
        """Sample the sites, run the network, and observe or sample ``"obs"``."""
        runner, likelihood = self.bind(follow=True), self.likelihood
        declare_model(self, runner)
        place, shapes = runner.placement, runner.shapes(supplied_values())
        with _DrawRecorder() as recorded:
            values = {
                name: pyro.sample(
                    name,
                    self.prior.of_site(name, shape, runner),
                    infer={WEIGHT_KEY: runner.weight(name)} if name in runner.places else {},
                )
                for name, shape in shapes.items()
            }
        if poutine.get_mask() is False:  # Predictive returns only sites that a bare run shows.
            for name, size in runner.site_map.factors.items():
                if name not in shapes:
                    zeros = torch.zeros(size, dtype=place.precise.dtype, device=place.device)
                    pyro.deterministic(name, zeros)
        if x is None:  # Lets a guide set itself up without data.
            return None
        if not is_traced():
            learns = y is not None and any(value.requires_grad for value in values.values())
            follow_guides(self, recorded.ownerships, learns and torch.is_grad_enabled())
        given, validate = (x, y), poutine.util.is_validation_enabled() and not is_traced()
        x, y = read_pair(self, x, y, check=validate)
        x, y = place(x), likelihood.placed(y, place)

        rows: dict[str, RowValues] = {}
        statistics: dict[str, Tensor] = {}
        for draw, names in recorded.sites.items():
            statistics |= draw.statistics
            if by_row := draw.for_rows(runner, x, y):
                rows |= dict.fromkeys(names, by_row)
        particles, draws = split_particles(values, shapes)
        run = partial(runner, rows=rows)
        if self.posthoc is not None and self.posthoc.is_posterior:
            run = partial(self.posthoc.run_network, runner)
        outputs = (run({**draw, **statistics}, likelihood.inputs(x, y)) for draw in draws)
        by_particle = [likelihood.parts(likelihood.tensor_of(output), y) for output in outputs]
        points = runner.trainable_points()
        if y is not None and points and am_i_wrapped() and poutine.get_mask() is not False:
            pyro.factor(POINT_PRIOR, -self.prior.penalty(points, runner))
        sites = {
            site: _observation([p[site] for p in by_particle], particles, validate)
            for site in by_particle[0]
        }
        num_rows, observed = int(next(iter(sites.values()))[0].batch_shape[-1]), {}
        with pyro.plate("data", num_rows, dim=-1):
            for site, (distribution, value) in sites.items():
                scale = 1.0 if y is None else by_particle[0][site].share * self.num_data / num_rows
                with poutine.scale(scale=scale):
                    observed[site] = pyro.sample(
                        site, distribution, obs=value, infer={ROWS_KEY: rows}
                    )
        if y is not None and torch.is_grad_enabled():
            self.columns.learn(given)
        return observed.get(OBSERVED, observed)

    def bind(self, *, follow: bool = False) -> Runner:
        """The network as it is now. With ``follow``, the likelihood takes its device and type."""
        runner = Runner(self.site_map, self.net)
        if follow:
            runner.placement.precise.adopt(self.likelihood, self.likelihood.temperature)
        return runner

    def extra_repr(self) -> str:
        return f"{self.likelihood.name}, {len(self.site_names)} sites, num_data={self.num_data}"


def _add_settings(model: LiftedModel, state: Table, prefix: str, _: object) -> None:
    entries = state_of(model.bind(), model.likelihood, model.prior, model.columns)
    entries |= {} if model.posthoc is None else model.posthoc.state()
    state.update({prefix + key: value for key, value in entries.items()})


def _take_settings(model: LiftedModel, state: Table, prefix: str, *_: object) -> None:
    starts = tuple(prefix + start for start in (SETTINGS, CENTRE, PostHoc.KEY))
    keys = [key for key in state if key.startswith(starts)]
    if prefix + SETTINGS in keys:
        entries = {key.removeprefix(prefix): state.pop(key) for key in keys}
        check_state(entries, model.net, model.likelihood, model.prior)
        adopt_state(entries, model.likelihood, model.prior, model.columns)
        model.posthoc = PostHoc.in_state(entries)


def posthoc_of(model: LiftedModel) -> PostHoc | None:
    """The model's post-hoc approximation, which follows the network's device and type."""
    if (posthoc := model.posthoc) is not None:
        like = next(weight for weight in model.net.parameters() if weight.is_floating_point())
        model.posthoc = posthoc = posthoc.to(Placement(like.device, like.dtype))
    return posthoc


def is_linearised(model: LiftedModel) -> bool:
    """Whether its sites act through the network's linearisation, and not through the network."""
    is_posterior = model.posthoc is not None and model.posthoc.is_posterior
    return is_posterior and model.site_map.has_hidden_sites


def read_pair(
    model: LiftedModel, x: Data, y: Data, *, check: bool, labels: bool = False
) -> tuple[Data, Data]:
    """A user's inputs and targets as the network and the likelihood take them.

    ``labels`` says that the targets came under that name, as Hugging Face's do.
    """
    x, y = model.columns.align((x, y))
    likelihood = model.likelihood
    x, y = network_inputs(model.net, x), as_tensors(likelihood.match_labels(y))
    if isinstance(likelihood, Loss) and likelihood.function is None:
        x = by_name(model.net, x)
    elif y is not None and not isinstance(likelihood, Loss):
        ignore = IGNORED if likelihood.ignore_index is None else likelihood.ignore_index
        x, shifted = language_pair(
            model.net, x, y[0] if isinstance(y, Weighted) else y, ignore, labels=labels
        )
        y = Weighted(shifted, y.weights) if isinstance(y, Weighted) else shifted
    if check:
        check_finite((x, y.weights if isinstance(y, Weighted) else None))
        check_finite(y, missing=True)
        if y is not None and isinstance(x, Tensor):
            count_rows((x, y))
    return x, y


def _observation(
    parts: list[Part], particles: torch.Size, validate: bool
) -> tuple[Distribution, Nest]:
    """One site's distribution and value, from its part of each particle's output."""
    head, _, y, _ = parts[0]
    by_particle = [head(part.output) for part in parts]
    distribution = Particles(by_particle, particles) if particles else by_particle[0]
    if y is None:
        return distribution, None
    if validate:
        head.check_targets(y, by_particle[0])
    targets = head.targets(y, by_particle[0])
    if targets.is_plain and not head.reshapes_loss and not isinstance(by_particle[0], Outputs):
        return distribution, targets.values
    rows = torch.stack([head.log_likelihood(particle, targets) for particle in by_particle]).view(
        *particles, -1
    )
    scored = Scored(distribution, targets, rows)
    return scored, scored.value


class _DrawRecorder(Messenger):
    """Notes which sites were given a mixture's draw, unchanged."""

    def __init__(self) -> None:
        self.sites: dict[MixtureDraw, list[str]] = {}
        self.ownerships: list[Ownership] = []

    def _pyro_post_sample(self, msg: Message) -> None:
        draw, name = msg["infer"].get(DRAW_KEY), msg["name"]
        if OWNERSHIP_KEY in msg["infer"]:
            self.ownerships.append(msg["infer"][OWNERSHIP_KEY])
        if draw is not None and name in draw.slots and msg["value"] is draw.values[name]:
            self.sites.setdefault(draw, []).append(name)


def trainable(model: LiftedModel, runner: Runner) -> dict[str, Tensor]:
    """The point estimates and the likelihood's own parameters."""
    parameters = {f"net.{name}": value for name, value in runner.points.items()}
    parameters.update(model.likelihood.named_parameters("likelihood"))
    return {name: value for name, value in parameters.items() if value.requires_grad}


def what_the_store_lacks(model: LiftedModel) -> str | None:
    """What Pyro's param store, which has just been loaded, cannot give this model."""
    runner = model.bind()
    if any(f"{model._prefix}.{name}" not in stored_params() for name in trainable(model, runner)):
        return "this network's point estimates"
    return "running statistics" if runner.statistics and not runner.batches_seen() else None


def is_calibrated(model: LiftedModel) -> bool:
    """Whether something was measured on its final weights."""
    heads = model.likelihood.heads().values()
    return model.posthoc is not None or any(head.temperature.ne(1).any() for head in heads)


def declare_model(model: LiftedModel, runner: Runner) -> None:
    adopted = declare(model, model._prefix, trainable(model, runner))
    if adopted and runner.statistics and not runner.batches_seen():
        warnings.warn(
            "The weights came from Pyro's param store, which holds no running statistics, and "
            "this network has none yet. Use pyro_empatch.save and load instead.",
            stacklevel=2,
        )


def is_customised(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling ``module`` does more than ``kind.forward``, so that it has to be called."""
    overridden = (
        type(module).forward is not kind.forward or type(module).__call__ is not kind.__call__
    )
    return overridden or "forward" in module.__dict__ or has_hooks(module)


def has_free_shape(key: str) -> bool:
    """Whether an entry of a model's ``state_dict`` may have any shape, or be absent."""
    owner, _, name = f".{key}".rpartition(".")
    is_calibration = ".likelihood" in owner and name in ("temperature", *OPTIONAL_BUFFERS)
    is_setting = name == SETTINGS or f".{CENTRE}" in f".{key}"
    return is_calibration or is_setting or key.partition(".")[0] == PostHoc.KEY
