"""``DirectProgram``: run a plain lifted network on given weights, without Pyro."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, TypeGuard, cast

import torch
from torch import Tensor

from .._core.batches import Arguments
from .._core.foreign import shell_of
from .._core.targets import unwrap
from .._core.tensors import Nest
from ..network.evaluation import Evaluation
from ..network.gains import split_factor
from ..network.layers import has_own_sites
from ..network.lifted import LiftedModel, is_customised, is_linearised
from ..network.likelihood import Likelihood, Part
from ..network.posthoc import Correction, PostHoc
from .arguments import Model
from .program import Conditional, Program, Sample
from .record import FitRecord
from .traces import shaped


def runs_directly(model: Model) -> TypeGuard[LiftedModel]:
    """Whether it is a lifted network with no hooks, ``forward`` or ``PyroSample`` of its own."""
    if not isinstance(model, LiftedModel):
        return False
    return not (is_customised(model, LiftedModel) or has_own_sites(model.net))


def program_of(
    model: Model, record: FitRecord | None = None, posthoc: PostHoc | None = None
) -> Program:
    """The way to run ``model`` for one call. Only a direct run applies ``posthoc``."""
    return DirectProgram(model, record, posthoc) if runs_directly(model) else Program(model, record)


class Pass(NamedTuple):
    """One draw's output for one batch, by head, with what is to be added to it."""

    sample: Sample
    parts: dict[str, Part]
    correction: Correction | None


class DirectProgram(Program):
    """Runs a lifted network in evaluation mode, and adds any ``posthoc`` uncertainty to it."""

    model: LiftedModel

    def __init__(
        self, model: LiftedModel, record: FitRecord | None, posthoc: PostHoc | None = None
    ) -> None:
        super().__init__(model, record)
        self.posthoc = posthoc

    @cached_property
    def evaluation(self) -> Evaluation:
        likelihood = self.model.likelihood
        if not (place := self.place.precise).holds(likelihood.temperature):
            likelihood = copy.deepcopy(likelihood).to(place.device, place.dtype)
        if self.posthoc is not None:
            likelihood = cast(Likelihood, shell_of(likelihood, {}))
            self.posthoc.shrink_noise(likelihood)
        return Evaluation(self.model.site_map, self.model.net, likelihood)

    @property
    def likelihood(self) -> Likelihood:
        return cast(Likelihood, self.evaluation.head)

    def conditionals(
        self, samples: Iterable[Sample], args: Arguments, site: str | None = None
    ) -> Iterator[Conditional]:
        for number, forward in enumerate(self.passes(samples, args)):
            if site is not None and site not in forward.parts:
                known = list(forward.parts)
                raise ValueError(f"There is no site {site!r} to predict. The model has {known}.")
            yield from self.read(forward, site or next(iter(forward.parts)), check=number == 0)

    def passes(self, samples: Iterable[Sample], args: Arguments) -> Iterator[Pass]:
        """Each draw's pass over one batch. The post-hoc pass serves as the first, if it can."""
        (x, y), correction = self.placed(args), None
        for sample in samples:
            output = None
            if self.posthoc is not None and correction is None:
                is_same = _are_equal(self.foreign_values(sample), self.place(self.posthoc.point))
                varying = (*sample.varying, *sample.statistics) if is_same else ()
                correction = self.posthoc.correct(self.evaluation, x, varying)
                output = correction.output if is_same else None
            if output is None:
                output = self.output(sample, x, self.likelihood.tensor_of)
            yield Pass(sample, self.likelihood.parts(output, y), correction)

    def read(self, forward: Pass, site: str, *, check: bool = True) -> Iterator[Conditional]:
        """One head's distribution in a pass; or several, if its uncertainty is drawn."""
        sample, parts, correction = forward
        head, output, y, _ = parts[site]
        with self.evaluation.running():
            whole = head(output)
            if check and y is not None:
                head.check_targets(y, whole)
            targets = None if y is None else head.targets(y, whole)
        if correction is None:
            yield Conditional(sample.weight, unwrap(whole), targets)
            return
        draws = sample.num_output_draws, sample.seed
        for share, distribution in correction.widen(site, unwrap(whole), *draws):
            yield Conditional(
                sample.weight * share, distribution, targets, correction.unfamiliarity
            )

    def placed(self, args: Arguments) -> tuple[Nest, Nest]:
        """What the network is called with, and any targets, on its device."""
        y = self.likelihood.placed(args[1], self.place) if len(args) > 1 else None
        return self.place(self.likelihood.inputs(args[0], y)), y

    def output(self, sample: Sample, x: Nest, read: Callable[[Nest], Nest] | None = None) -> Nest:
        """The network's output under the draw, or what ``read`` makes of it."""
        values = self.values(sample)
        if self.model.posthoc is not None and is_linearised(self.model):
            output = self.model.posthoc.run_network(self.evaluation.runner, values, x)
            return output if read is None else read(output)
        with self.evaluation.running():
            return self.evaluation(values, x, (*sample.varying, *sample.statistics), read)

    def values(self, sample: Sample) -> dict[str, Tensor]:
        """The draw's weights and statistics, checked, and as the network takes them."""
        unmatched = self.model.site_map.shapes.keys() ^ sample.values.keys()
        if unmatched := {name for name in unmatched if not split_factor(name)}:
            raise ValueError(
                f"The guide and the model disagree about the sites {sorted(unmatched)[:4]}. "
                "Pass the model that the guide was made for."
            )
        values = self.place({**sample.values, **sample.statistics})
        if sample.index is None:  # Samples that the user brought.
            shapes = self.evaluation.runner.shapes(values)
            values = {name: shaped(name, values[name], shape) for name, shape in shapes.items()}
        return values

    def foreign_values(self, sample: Sample) -> dict[str, Tensor]:
        """Those of the draw's ``values`` that are not the network's own."""
        values = self.values(sample)
        with self.evaluation.running():
            own = self.evaluation.runner.held()
        return {k: v for k, v in values.items() if k not in own or not torch.equal(v, own[k])}


def _are_equal(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)
