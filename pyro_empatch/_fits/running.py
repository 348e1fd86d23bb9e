"""Run a model on one draw, and return the distribution that it predicts."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import cast

import torch
from pyro import poutine
from pyro.distributions import MaskedDistribution
from torch import Tensor
from torch.distributions import Distribution

from .._data import Arguments, Data, lengths_in, naming_nans, seeded
from .._foreign import mask_of
from .._model import (
    OBSERVED,
    FillMasked,
    Likelihood,
    Model,
    OwnParams,
    Part,
    Scored,
    data_nodes,
    lifted_in,
    network_of,
    placement_of,
    row_distribution,
    runs_directly,
    undisturbed,
    warn_about_probabilities,
)
from .._network import Evaluation, split_factor
from .._predictive import Targets, unwrap
from .given import Given, check_names, shaped, warn_about_priors

_MODEL_SEED = 2**40


@dataclass(frozen=True)
class Sample:
    """One draw of the latents. ``seed`` serves any randomness left in the model.

    ``varying`` names the values that differ between draws. With ``is_point``, the components
    ``index`` decide the draw, but for negligible noise. ``stats`` are a sampler's own.
    """

    predictor: "Predictor"
    values: Mapping[str, Tensor]
    weight: float
    seed: int
    varying: tuple[str, ...]
    trace: poutine.Trace | None = None
    index: Tensor | None = None
    is_point: bool = False
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    member: int | None = None
    stats: Mapping[str, Tensor] = field(default_factory=dict)


class Predictor:
    """Runs one model for the length of one call: a lifted network directly, if it can."""

    def __init__(self, model: Model, params: OwnParams) -> None:
        self.model, self.place, self.params = model, placement_of(model), params
        self.evaluation: Evaluation | None = None
        if runs_directly(model):
            head = model.likelihood
            if not (place := self.place.precise).holds(head.temperature):
                head = copy.deepcopy(head).to(place.device, place.dtype)
            self.evaluation = Evaluation(network_of(model), model.net, head)

    def __call__(
        self, sample: Sample, args: Arguments, site: str | None = None, *, check: bool = True
    ) -> tuple[Distribution, Targets | None]:
        """The distribution over the targets with the rows first, and any targets given."""
        if self.evaluation is None:
            return self._from_trace(sample, self.place(args), site)
        parts = self.parts(sample, args)
        if site is not None and site not in parts:
            raise ValueError(f"There is no site {site!r} to predict. The model has {list(parts)}.")
        return self.read(parts[site or next(iter(parts))], check=check)

    def parts(self, sample: Sample, args: Arguments) -> dict[str, Part]:
        """For a lifted model that runs directly, each head's part of one pass."""
        assert self.evaluation is not None
        head, y = cast(Likelihood, self.evaluation.head), self.place.precise(args[1:] or (None,))[0]
        return head.parts(self.output(sample, head.inputs(args[0], y), head.tensor_of), y)

    def values(self, sample: Sample) -> dict[str, Tensor]:
        """The draw's weights and statistics, checked, and as the network takes them."""
        assert self.evaluation is not None
        odd = self.evaluation.runner.network.shapes.keys() ^ sample.values.keys()
        if odd := {name for name in odd if not split_factor(name)}:
            raise ValueError(
                f"The guide and the model disagree about the sites {sorted(odd)[:4]}. "
                "Pass the model that the guide was made for."
            )
        values = self.place({**sample.values, **sample.statistics})
        if sample.index is None:  # Samples that the user brought.
            shapes = self.evaluation.runner.shapes(values)
            values = {name: shaped(name, values[name], shape) for name, shape in shapes.items()}
        return values

    def output(
        self, sample: Sample, x: Data, read: Callable[[Data], Data] = lambda own: own
    ) -> Data:
        assert self.evaluation is not None
        values, varying = self.values(sample), (*sample.varying, *sample.statistics)
        with self.evaluation.running():
            return self.evaluation(values, self.place(x), varying, read)

    def read(self, part: Part, *, check: bool = True) -> tuple[Distribution, Targets | None]:
        assert self.evaluation is not None
        with self.evaluation.running():
            distribution = part.head(part.output)
            if check:
                warn_about_probabilities(part)
            if part.y is None:
                return unwrap(distribution), None
            if check:
                part.head.check_targets(part.y, distribution)
            return unwrap(distribution), part.head.targets(part.y, distribution)

    def trace(
        self,
        sample: Sample,
        args: Arguments,
        kwargs: Data,
        *,
        observe: bool = True,
        depth: int | None = None,
    ) -> poutine.Trace:
        """The model's trace under the draw's values, enumerated left of ``depth`` plates."""
        model = self.model if observe else poutine.uncondition(self.model)
        model = model if depth is None else poutine.enum(model, -1 - depth)
        if sample.trace is None:
            model = Given(dict(sample.values))(model)
        else:
            model = poutine.replay(model, trace=sample.trace)
        alone = seeded(sample.seed + _MODEL_SEED)
        with alone, undisturbed(self.model), self.params.in_store(), naming_nans((args, kwargs)):
            trace = poutine.trace(FillMasked()(model)).get_trace(*args, **kwargs)
        if sample.trace is None:
            check_names(sample.values, trace)
        lengths = lengths_in((args, kwargs))
        for node in data_nodes(trace, sample.values).values():
            for frame in node["cond_indep_stack"]:
                if frame.full_size in lengths and frame.size not in lengths:
                    raise ValueError(
                        f"The plate {frame.name!r} takes a random {frame.size} of its "
                        f"{frame.full_size} rows, so the predictions would not line up with the "
                        "data. Pass a version of the model that does not subsample."
                    )
        return trace

    def _from_trace(
        self, sample: Sample, args: Arguments, site: str | None
    ) -> tuple[Distribution, Targets | None]:
        trace = self.trace(sample, args, {})
        nodes = data_nodes(trace, sample.values)
        if sample.trace is None and any(not n["is_observed"] for n in nodes.values()):
            warn_about_priors(nodes, site)
        if site is None and (len(nodes) == 1 or OBSERVED in nodes):
            site = OBSERVED if OBSERVED in nodes else next(iter(nodes))
        site = next(iter(nodes)) if site is None and lifted_in(self.model) else site
        if site not in nodes:
            raise ValueError(
                f"Say which site to predict with site=. The model's data sites are {list(nodes)}."
            )
        node = nodes[site]
        if isinstance(node["fn"], Scored):
            return row_distribution(node), node["fn"].targets
        mask, fn = mask_of(node), node["fn"]
        rows = row_distribution(
            node | {"fn": fn.base_dist} if isinstance(fn, MaskedDistribution) else node
        )
        if not node["is_observed"]:
            return rows, None
        if mask is not None:
            mask = torch.as_tensor(mask, device=node["value"].device)
            extra = fn.event_dim - len(rows.event_shape)
            mask = mask.view(mask.shape + (1,) * extra).expand(rows.batch_shape)
        return rows, Targets(node["value"].expand(rows.batch_shape + rows.event_shape), mask)
