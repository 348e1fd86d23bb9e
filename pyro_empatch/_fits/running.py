"""Run a model on one draw, and return the distribution that it predicts."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

from pyro import poutine
from torch import Tensor
from torch.distributions import Distribution

from .._data import Arguments, Data, lengths_in, seeded
from .._model import (
    OBSERVED,
    Likelihood,
    Model,
    data_nodes,
    network_of,
    placement_of,
    row_distribution,
    runs_directly,
    undisturbed,
)
from .._network import Evaluation, split_factor
from .._predictive import unwrap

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

    def __init__(self, model: Model) -> None:
        self.model, self.place = model, placement_of(model)
        self.evaluation: Evaluation | None = None
        if runs_directly(model):
            head = model.likelihood
            if not (place := self.place.precise).holds(head.temperature):
                head = copy.deepcopy(head).to(place.device, place.dtype)
            self.evaluation = Evaluation(network_of(model), model.net, head)

    def __call__(
        self, sample: Sample, args: Arguments, site: str | None = None, *, check: bool = True
    ) -> tuple[Distribution, Tensor | None]:
        """The distribution over the targets with the rows first, and any targets given."""
        if self.evaluation is None:
            return self._from_trace(sample, self.place(args), site)
        odd = self.evaluation.runner.network.shapes.keys() ^ sample.values.keys()
        if odd := {name for name in odd if not split_factor(name)}:
            raise ValueError(
                f"The guide and the model disagree about the sites {sorted(odd)[:4]}. "
                "Pass the model that the guide was made for."
            )
        values, (x, *y) = self.place({**sample.values, **sample.statistics}), self.place(args)
        head = cast(Likelihood, self.evaluation.head)
        with self.evaluation.running():
            varying = (*sample.varying, *sample.statistics)
            distribution = head(self.evaluation(values, x, varying, head.tensor_of))
            if y and check:
                head.check_targets(y[0], distribution)
            return unwrap(distribution), head.targets(y[0], distribution) if y else None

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
            model = poutine.condition(model, dict(sample.values))
        else:
            model = poutine.replay(model, trace=sample.trace)
        with seeded(sample.seed + _MODEL_SEED), undisturbed(self.model):
            trace = poutine.trace(model).get_trace(*args, **kwargs)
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
    ) -> tuple[Distribution, Tensor | None]:
        nodes = data_nodes(self.trace(sample, args, {}), sample.values)
        if site is None and (len(nodes) == 1 or OBSERVED in nodes):
            site = OBSERVED if OBSERVED in nodes else next(iter(nodes))
        if site not in nodes:
            raise ValueError(
                f"Say which site to predict with site=. The model's data sites are {list(nodes)}."
            )
        node = nodes[site]
        if node["mask"] is not None:
            raise ValueError(f"The site {site!r} is masked. Pass only the rows that are observed.")
        return row_distribution(node), node["value"] if node["is_observed"] else None
