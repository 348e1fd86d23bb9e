"""A fit's Laplace approximation and out-of-distribution score, as a plain module."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import cast

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.distributions import paired_normals
from .._core.foreign import graph_of, is_traced
from .._core.tensors import Json, Nest, Placement, map_tensors, tensors_in
from ..laplace.linearisation import JacobianPass, NetworkAtPoint
from ..laplace.posthoc import BatchLaplace, PostHocLaplace
from ..laplace.widening import widened
from ..network.evaluation import Evaluation
from ..network.inputs import call_arguments
from ..network.likelihood import Likelihood
from ..network.posthoc import PostHoc
from ..network.runner import Runner

_EXAMPLE_ROWS = 13


class ServedLaplace(nn.Module):
    """The approximation, with a private ``net`` at the linearisation point, and its ``runner``.

    No tracer follows a backward pass, so one is recorded as plain operations beforehand.
    """

    def __init__(
        self, posthoc: PostHoc, net: nn.Module, runner: Runner, likelihood: Likelihood
    ) -> None:
        super().__init__()
        self.net, self.runner = net, runner
        self.laplace = laplace = cast(PostHocLaplace, copy.deepcopy(replace(posthoc, point={})))
        self.likelihood, self.ood_score = likelihood.eval(), laplace.ood_score
        self.covariances = nn.ModuleList(head.covariance for head in laplace.heads.values())
        self.graph: nn.Module | None = None
        self.problem = ""
        if laplace.needs_gradients:
            try:
                self._record(_made_up(laplace.example, runner.placement))
            except Exception as error:  # Eager calls need no graph.
                self.problem = f"{type(error).__name__}: {error}"[:300]

    def _record(self, example: Nest) -> None:
        def pass_over(x: Nest) -> JacobianPass:
            return self.laplace.pass_over(self._network(), x)

        self.layout = map_tensors(lambda t: t.new_empty(0), pass_over(example))
        self.names = list(example) if isinstance(example, Mapping) else None
        with warnings.catch_warnings(action="ignore"), pyro.validation_enabled(False):
            self.graph = graph_of(lambda x: list(tensors_in(pass_over(x))), example)

    def _network(self) -> NetworkAtPoint:
        runner, likelihood = self.runner, self.likelihood

        def forward(x: Nest, around: AbstractContextManager[object]) -> Nest:
            args, kwargs = call_arguments(runner.net, x)
            with around:
                return likelihood.tensor_of(runner.net(*args, **kwargs))

        return NetworkAtPoint(runner, likelihood, forward)

    def _private_network(self) -> NetworkAtPoint:
        """One whose hooks no other thread meets."""
        runner = self.runner
        return NetworkAtPoint.of(Evaluation(runner.site_map, runner.net, self.likelihood), {})

    def forward(self, x: Nest) -> BatchLaplace:
        network = self._network() if is_traced() else self._private_network()
        if not (is_traced() and self.laplace.needs_gradients):
            return self.laplace.at_batch(network, self.laplace.pass_over(network, x))
        if self.graph is None:
            raise RuntimeError(
                f"The backward pass that widens this fit's bands could not be recorded "
                f"({self.problem}), so it cannot be traced. Call retrofit with sites='output', or "
                "fit with doubt=False."
            )
        # The record assumes the strides of its made-up inputs.
        x = map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), x)
        if self.names is not None and isinstance(x, Mapping):
            x = {name: x[name] for name in self.names}
        flat = iter(self.graph(x))
        return self.laplace.at_batch(network, map_tensors(lambda _: next(flat), self.layout))

    def normals(self, site: str, count: int, seed: int) -> Tensor | None:
        """The standard draws that ``predict`` would make of a head's logits, if it makes any."""
        laplace = self.laplace.heads.get(site)
        if laplace is None or not laplace.has_classes:
            return None
        return paired_normals(count, laplace.linearisation.width, seed).to(
            laplace.covariance.priors
        )

    def widen(
        self,
        batch: BatchLaplace,
        site: str,
        base: Distribution,
        copies: int,
        normals: Tensor | None,
    ) -> Distribution:
        """``base``, of so many ``copies`` of the rows, widened; or at its logits' ``normals``."""
        laplace, head = self.laplace.heads.get(site), batch.heads[site]
        if laplace is None:
            return base
        if normals is not None:
            return laplace.at_logits(batch.variances[site], base, head, normals)
        return widened(
            base, torch.cat([laplace.added_variance(batch.variances[site], head)] * copies)
        )


def _made_up(example: Json, place: Placement) -> Nest:
    """Inputs of the shapes and types that ``example`` describes."""
    if "named" in example:
        return {name: _made_up(part, place) for name, part in example["named"].items()}
    if "listed" in example:
        return tuple(_made_up(part, place) for part in example["listed"])
    return place(
        torch.ones(_EXAMPLE_ROWS, *example["shape"], dtype=getattr(torch, example["dtype"]))
    )
