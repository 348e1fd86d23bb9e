"""A network and a likelihood as a Pyro model."""

import warnings
from collections.abc import Mapping, Sequence
from typing import ClassVar

import pyro
import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message, am_i_wrapped
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from .._core.foreign import has_hooks, is_traced, supplied_values
from .._core.frames import Columns
from .._core.targets import IGNORED, Targets, Weighted
from .._core.tensors import Data, as_tensors, check_finite, count_rows
from .._family.draw import Draw, RowDraws
from .inputs import by_name, language_pair, network_inputs
from .likelihood import OBSERVED, Likelihood, Loss, Outputs, Part
from .prior import Prior
from .runner import Runner, SiteMap
from .selection import Weight
from .store import declare, unique_name

POINT_PRIOR = "_point_prior"
# Keys of a site's ``infer`` dict, through which models, guides and handlers tell each other:
WEIGHT_KEY = "empatch_weight"  # the network's own weight at a latent,
DRAW_KEY = "empatch_draw"  # the ``Draw`` that a latent's value is part of,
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
        self.prior = prior or Prior(prior_scale, set(), {})
        self._prefix = unique_name("LiftedModel")
        self.bind(follow=True)

    @property
    def prior_scale(self) -> float:
        return self.prior.scale

    @prior_scale.setter
    def prior_scale(self, scale: float) -> None:
        self.prior.scale = scale

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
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
        outputs = (runner({**draw, **statistics}, likelihood.inputs(x, y), rows) for draw in draws)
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


def read_pair(
    model: LiftedModel, x: Data, y: Data, *, check: bool, labels: bool = False
) -> tuple[Data, Data]:
    """A user's inputs and targets as the network and the likelihood take them.

    ``labels`` says that the targets came under that name, as Hugging Face's do.
    """
    x, y = model.columns.align((x, y))
    x, y, likelihood = network_inputs(model.net, x), as_tensors(y), model.likelihood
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

    def _pyro_post_sample(self, msg: Message) -> None:
        draw, name = msg["infer"].get(DRAW_KEY), msg["name"]
        if draw is not None and name in draw.means and msg["value"] is draw.values[name]:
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


def split_particles(
    values: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> tuple[torch.Size, list[Mapping[str, Tensor]]]:
    """The particles' shape, left of the data plate, and each particle's weights."""
    extra = [value.shape[: value.dim() - len(shapes[name])] for name, value in values.items()]
    if not any(extra):
        return torch.Size(), [values]
    particles = max(extra, key=torch.Size.numel)
    flat = {name: value.reshape(-1, *shapes[name]) for name, value in values.items()}
    draws: list[Mapping[str, Tensor]] = [
        {name: value[i % len(value)] for name, value in flat.items()}
        for i in range(particles.numel())
    ]
    if len(draws) == 1:
        return torch.Size(), draws
    return (particles[:-1] if particles[-1] == 1 else particles), draws


class Particles(TorchDistribution):
    """One distribution over the rows for each particle, stacked."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}

    def __init__(self, parts: Sequence[TorchDistribution], shape: torch.Size) -> None:
        self.parts = parts
        super().__init__(shape + parts[0].batch_shape, parts[0].event_shape, validate_args=False)

    @property
    def support(self) -> Constraint:
        return self.parts[0].support

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = torch.stack([part.sample(sample_shape) for part in self.parts], len(sample_shape))
        return draws.reshape(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        values = value.expand(self.shape()).reshape(len(self.parts), -1, *self.event_shape)
        each = [part.log_prob(row) for part, row in zip(self.parts, values, strict=True)]
        return torch.stack(each).reshape(self.batch_shape)


class Scored(TorchDistribution):
    """``predicted``, but for its ``value``, at which the rows' log-likelihoods are ``rows``."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}

    def __init__(self, predicted: Distribution, targets: Targets, rows: Tensor) -> None:
        self.predicted, self.targets, self.rows = predicted, targets, rows
        values = targets.values
        self.value = values if isinstance(values, Tensor) else rows.new_zeros(rows.shape[-1])
        super().__init__(rows.shape, self.value.shape[1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Scored":
        twin = Scored(self.predicted, self.targets, self.rows.expand(torch.Size(batch_shape)))
        twin.value = self.value
        return twin

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.predicted.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rows if value is self.value else self.predicted.log_prob(value)
