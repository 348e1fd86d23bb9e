"""A network and a likelihood as a Pyro model."""

import warnings
from collections.abc import Collection, Mapping
from functools import partial

import pyro
import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message, am_i_wrapped
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.foreign import Table, has_hooks, is_traced, supplied_values
from .._core.frames import Columns
from .._core.targets import IGNORED, Weighted
from .._core.tensors import Data, as_tensors, check_finite, count_rows
from .._family.draw import Draw, RowDraws
from .doubt import DOUBT, Doubt
from .inputs import by_name, language_pair, network_inputs
from .jacobians import linearised
from .likelihood import OBSERVED, Likelihood, Part
from .loss import Loss, Outputs
from .particles import Particles, Scored, split_particles
from .prior import Prior
from .runner import Runner, SiteMap
from .selection import Weight, list_weights
from .settings import CENTRE, SETTINGS, adopt_state, check_state, state_of
from .store import declare, unique_name
from .tenancy import Tenancy, follow_guides

POINT_PRIOR = "_point_prior"
# Keys of a site's ``infer`` dict, through which models, guides and handlers tell each other:
WEIGHT_KEY = "empatch_weight"  # the network's own weight at a latent,
DRAW_KEY = "empatch_draw"  # the ``Draw`` that a latent's value is part of,
TENANCY_KEY = "empatch_tenancy"  # the ``Tenancy`` of the guide that drew it,
ROWS_KEY = "empatch_rows"  # and, at the observed site, each latent's ``RowDraws``.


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
        self.doubt: Doubt | None = None
        self.prior = prior or Prior(prior_scale, set(), {})
        self._prefix = unique_name("LiftedModel")
        self.bind(follow=True)
        self.register_state_dict_post_hook(_add_settings)
        self.register_load_state_dict_pre_hook(_take_settings)

    @property
    def prior_scale(self) -> float:
        return self.prior.scale

    @prior_scale.setter
    def prior_scale(self, scale: float) -> None:
        self.prior.scale = scale

    def forget_calibration(self) -> None:
        """Drop what was measured on the last fit's weights: the temperature, and the doubt."""
        self.likelihood.reset_temperature()
        self.doubt, self.prior.scales = None, {}

    def set_sites(self, names: Collection[str]) -> None:
        """Make these weights the sites, in place of those that ``lift`` chose."""
        layers = self.site_map.output_layers
        chosen = [each for name, each in list_weights(self.net, layers).items() if name in names]
        self.site_names, self.site_map = (
            tuple(w.name for w in chosen),
            SiteMap(chosen, layers, False),
        )

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__({"doubt": None} | state)
        self._prefix = unique_name("LiftedModel")

    def forward(self, x: Data, y: Data = None) -> Tensor | dict[str, Tensor] | None:
        """Sample the sites, run the network, and observe or sample ``"obs"``."""
        runner, likelihood = self.bind(follow=True), self.likelihood
        declare_model(self, runner)
        place, shapes = runner.placement, runner.shapes(supplied_values())
        with _Listener() as heard:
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
            follow_guides(self, heard.tenancies, learns and torch.is_grad_enabled())
        given, validate = (x, y), poutine.util.is_validation_enabled() and not is_traced()
        x, y = read_pair(self, x, y, check=validate)
        x, y = place(x), place.precise(y)

        rows: dict[str, RowDraws] = {}
        statistics: dict[str, Tensor] = {}
        for draw, names in heard.sites.items():
            statistics |= draw.statistics
            if by_row := runner.rows_of(draw, x, y):
                rows |= dict.fromkeys(names, by_row)
        particles, draws = split_particles(values, shapes)
        run = partial(runner, rows=rows)
        if self.doubt is not None and self.doubt.is_retrofit:
            run = partial(linearised, runner, linear=self.doubt.is_linear)
        outputs = (run({**draw, **statistics}, likelihood.inputs(x, y)) for draw in draws)
        each = [likelihood.parts(likelihood.tensor_of(output), y) for output in outputs]
        points = runner.trainable_points()
        if y is not None and points and am_i_wrapped() and poutine.get_mask() is not False:
            pyro.factor(POINT_PRIOR, -self.prior.penalty(points, runner))
        sites = {
            site: _observation([p[site] for p in each], particles, validate) for site in each[0]
        }
        num_rows, found = int(next(iter(sites.values()))[0].batch_shape[-1]), {}
        with pyro.plate("data", num_rows, dim=-1):
            for site, (distribution, value) in sites.items():
                scale = 1.0 if y is None else each[0][site].share * self.num_data / num_rows
                with poutine.scale(scale=scale):
                    found[site] = pyro.sample(site, distribution, obs=value, infer={ROWS_KEY: rows})
        if y is not None and torch.is_grad_enabled():
            self.columns.learn(given)
        return found.get(OBSERVED, found)

    def bind(self, *, follow: bool = False) -> Runner:
        """The network as it is now. With ``follow``, the likelihood takes its device and type."""
        runner = Runner(self.site_map, self.net)
        if follow:
            runner.placement.precise.adopt(self.likelihood, self.likelihood.temperature)
        return runner

    def extra_repr(self) -> str:
        return f"{self.likelihood.name}, {len(self.site_names)} sites, num_data={self.num_data}"


def _add_settings(model: LiftedModel, state: Table, prefix: str, _: object) -> None:
    found = state_of(model.bind(), model.likelihood, model.prior, model.columns)
    found |= {} if model.doubt is None else model.doubt.state()
    state.update({prefix + key: value for key, value in found.items()})


def _take_settings(model: LiftedModel, state: Table, prefix: str, *_: object) -> None:
    starts = tuple(prefix + start for start in (SETTINGS, CENTRE, DOUBT))
    keys = [key for key in state if key.startswith(starts)]
    if prefix + SETTINGS in keys:
        entries = {key.removeprefix(prefix): state.pop(key) for key in keys}
        check_state(entries, model.net, model.likelihood, model.prior)
        adopt_state(entries, model.likelihood, model.prior, model.columns)
        model.doubt = Doubt.of(entries)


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
) -> tuple[Distribution, Data]:
    """One site's distribution and value, from its part of each particle's output."""
    head, _, y, _ = parts[0]
    each = [head(part.output) for part in parts]
    distribution = Particles(each, particles) if particles else each[0]
    if y is None:
        return distribution, None
    if validate:
        head.check_targets(y, each[0])
    targets = head.targets(y, each[0])
    if targets.is_plain and not head.reshapes_loss and not isinstance(each[0], Outputs):
        return distribution, targets.values
    rows = torch.stack([head.log_likelihood(particle, targets) for particle in each]).view(
        *particles, -1
    )
    scored = Scored(distribution, targets, rows)
    return scored, scored.value


class _Listener(Messenger):
    """Notes which sites were given a mixture's draw, unchanged."""

    def __init__(self) -> None:
        self.sites: dict[Draw, list[str]] = {}
        self.tenancies: list[Tenancy] = []

    def _pyro_post_sample(self, msg: Message) -> None:
        draw, name = msg["infer"].get(DRAW_KEY), msg["name"]
        if TENANCY_KEY in msg["infer"]:
            self.tenancies.append(msg["infer"][TENANCY_KEY])
        if draw is not None and name in draw.slots and msg["value"] is draw.values[name]:
            self.sites.setdefault(draw, []).append(name)


def trainable(model: LiftedModel, runner: Runner) -> dict[str, Tensor]:
    """The point estimates and the likelihood's own parameters."""
    found = {f"net.{name}": value for name, value in runner.points.items()}
    found.update(model.likelihood.named_parameters("likelihood"))
    return {name: value for name, value in found.items() if value.requires_grad}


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
