"""A fit's doubt as a plain module: the spread of one head, and the unfamiliarity."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import pyro
import torch
from torch import Tensor, nn

from .._core.foreign import graph_of, is_traced, parameter_table
from .._core.tensors import Data, Placement, map_tensors, tensors_in
from ..network.doubt import Doubt, Look, Reading
from ..network.evaluation import Evaluation
from ..network.inputs import call_arguments
from ..network.lifted import LiftedModel
from ..network.likelihood import Likelihood
from .passes import Passes

_EXAMPLE_ROWS = 13


class Doubting(nn.Module):
    """A copy of the anchor, whose unchanged weights are those of the draws' copy ``beside`` it.

    No tracer follows a backward pass, so one is recorded as plain operations beforehand.
    """

    def __init__(
        self,
        model: LiftedModel,
        doubt: Doubt,
        values: Mapping[str, Tensor],
        likelihood: Likelihood,
        beside: nn.Module | None,
    ) -> None:
        super().__init__()
        tables = {name: value[None] for name, value in values.items()}
        self.anchor = Passes(model.site_map, model.net, tables, 1).requires_grad_(False).eval()
        for mine, theirs in zip(
            self.anchor.net.modules(), beside.modules() if beside else (), strict=False
        ):
            table, others = parameter_table(mine), parameter_table(theirs)
            table.update(
                {k: others[k] for k, p in table.items() if p is not None and p.equal(others[k])}
            )
        self.doubt, self.likelihood = copy.deepcopy(replace(doubt, values={})), likelihood.eval()
        scales = [each.scale for each in self.doubt.heads.values() if each.scale is not None]
        self.scales, self.familiarity = nn.ModuleList(scales), self.doubt.familiarity
        self.graph: nn.Module | None = None
        self.problem = ""
        if doubt.needs_gradients:
            try:
                example = _made_up(doubt.example, self.anchor.runner.placement)
                self.layout = map_tensors(lambda t: t.new_empty(0), self._look(example, False))
                self.names = list(example) if isinstance(example, Mapping) else None
                with warnings.catch_warnings(action="ignore"), pyro.validation_enabled(False):
                    self.graph = graph_of(lambda x: list(tensors_in(self._look(x, False))), example)
            except Exception as error:  # Eager calls need no graph.
                self.problem = f"{type(error).__name__}: {error}"[:300]

    def _look(self, x: Data, private: bool) -> Look:
        runner, likelihood = self.anchor.runner, self.likelihood
        if private:  # Its hooks are this thread's own.
            evaluation = Evaluation(runner.site_map, runner.net, nn.Identity())
            with evaluation.running():
                return self.doubt.look(
                    evaluation.runner,
                    likelihood,
                    lambda x, around: evaluation({}, x, (), likelihood.tensor_of, around),
                    x,
                )

        def run(x: Data, around: AbstractContextManager[object]) -> Data:
            args, kwargs = call_arguments(runner.net, x)
            with around:
                return likelihood.tensor_of(runner.net(*args, **kwargs))

        return self.doubt.look(runner, likelihood, run, x)

    def forward(self, x: Data) -> tuple[Look, Reading]:
        if not (is_traced() and self.doubt.needs_gradients):
            look = self._look(x, not is_traced())
        elif self.graph is None:
            raise RuntimeError(
                f"The backward pass that widens this fit's bands could not be recorded "
                f"({self.problem}), so it cannot be traced. Call retrofit with sites='output', or "
                "fit with doubt=False."
            )
        else:
            # The record assumes the strides of its made-up inputs.
            x = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), x)
            flat = iter(self.graph(x if self.names is None else {k: x[k] for k in self.names}))
            look = map_tensors(lambda _: next(flat), self.layout)
        return look, self.doubt.reading(look, self.likelihood)


def _made_up(example: Data, place: Placement) -> Data:
    """Inputs of the shapes and types that ``example`` describes."""
    if "named" in example:
        return {name: _made_up(each, place) for name, each in example["named"].items()}
    if "listed" in example:
        return tuple(_made_up(each, place) for each in example["listed"])
    return place(
        torch.ones(_EXAMPLE_ROWS, *example["shape"], dtype=getattr(torch, example["dtype"]))
    )
