"""One network of an exported fit, and the moments of its draws."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution

from .._core.distributions import class_log_probs, epistemic_variance
from .._core.foreign import parameter_table
from .._core.processes import GLOBAL_STATE
from .._core.targets import unwrap
from .._core.tensors import Nest
from .._program.calling import placement_of
from .._program.direct import DirectProgram
from .._program.program import Sample
from ..laplace.serving import ServedLaplace
from ..network.lifted import LiftedModel, is_linearised
from ..network.likelihood import Likelihood
from ..network.posthoc import PostHoc
from ..prediction.draws import MemberDraws
from ..prediction.result import NO_REFERENCE
from .passes import Passes


class Moments(NamedTuple):
    """One pass's draws [S, N, ...]: as ``values`` log probabilities, or means with a ``variance``.

    Widening has added the ``epistemic`` part of that. ``binary`` says that there is one binary
    label.
    """

    values: Tensor
    variance: Tensor | None
    epistemic: Tensor | None
    binary: bool


class Member(nn.Module):
    """One network with its likelihood. A retrofit has no ``passes`` besides its ``laplace``'s."""

    normals: Tensor | None

    def __init__(
        self,
        passes: Passes | None,
        likelihood: Likelihood,
        site: str,
        laplace: ServedLaplace | None = None,
        normals: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.passes, self.likelihood, self.site, self.laplace = passes, likelihood, site, laplace
        self.register_buffer("normals", normals)

    def forward(self, x: Nest) -> tuple[list[Moments], Tensor | None]:
        """Each pass's moments, and any unfamiliarity."""
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            with GLOBAL_STATE, pyro.validation_enabled(False):  # It would read the values.
                return self._moments(x)
        return self._moments(x)

    def _moments(self, x: Nest) -> tuple[list[Moments], Tensor | None]:
        laplace, unfamiliarity = self.laplace, None
        if laplace is not None:
            batch = laplace(x)
            unfamiliarity = laplace.laplace.unfamiliarity(batch)
        outputs, count = ([batch.output], 1) if self.passes is None else self.passes.outputs(x)

        def by_draw(tensor: Tensor) -> Tensor:
            return tensor.reshape(count, -1, *tensor.shape[1:]) if self.normals is None else tensor

        moments = []
        for output in outputs:
            base = self._distribution(output)
            if laplace is not None:
                base = laplace.widen(batch, self.site, base, count, self.normals)
            if (log_probs := class_log_probs(base)) is not None:
                moments.append(Moments(by_draw(log_probs), None, None, isinstance(base, Bernoulli)))
                continue
            added = epistemic_variance(base)
            mean, variance = by_draw(mean_of(base)), by_draw(variance_of(base))
            moments.append(
                Moments(mean, variance, None if added is None else by_draw(added), False)
            )
        return moments, unfamiliarity

    def _distribution(self, output: Nest) -> Distribution:
        likelihood = self.likelihood
        part = likelihood.parts(likelihood.tensor_of(output), None)[self.site]
        return unwrap(part.head(part.output))


def mean_of(distribution: Distribution) -> Tensor:
    """The mean, in a form that can be traced: torch's own for a t reads its values."""
    return distribution.loc if isinstance(distribution, dist.StudentT) else distribution.mean


def variance_of(distribution: Distribution) -> Tensor:
    """The variance, in a form that can be traced."""
    if isinstance(distribution, dist.StudentT):
        freedom = distribution.df
        return distribution.scale.square() * freedom / (freedom - 2).clamp_min(0)
    return distribution.variance


def member_of(
    draws: MemberDraws, samples: Sequence[Sample], site: str | None, unfamiliarity: bool
) -> Member:
    program, posthoc = cast(DirectProgram, draws.program), draws.posthoc
    model, heads = program.model, list(draws.fit.heads)
    if site is not None and site not in heads:
        raise ValueError(f"There is no site {site!r} to export. The model has {heads}.")
    if unfamiliarity and (posthoc is None or not posthoc.scores_rows):
        raise ValueError(NO_REFERENCE)
    if posthoc is None and is_linearised(model):
        raise TypeError("A model from retrofit can be exported only with its own guide.")
    place = program.place.precise
    likelihood = copy.deepcopy(model.likelihood).to(place.device, place.dtype)
    if posthoc is not None:
        posthoc.shrink_noise(likelihood)
    site = site or heads[0]
    if posthoc is not None and posthoc.is_posterior:
        laplace = _served_laplace(model, posthoc, likelihood, None)
        normals = laplace.normals(site, samples[0].num_output_draws, samples[0].seed)
        return Member(None, likelihood, site, laplace, normals)
    values = [program.values(sample) for sample in samples]
    tables = {name: torch.stack([draw[name] for draw in values]) for name in values[0]}
    passes = Passes(model.site_map, model.net, tables, len(values))
    if posthoc is None or not (unfamiliarity or posthoc.widens(site)):
        return Member(passes, likelihood, site)
    return Member(passes, likelihood, site, _served_laplace(model, posthoc, likelihood, passes.net))


def _served_laplace(
    model: LiftedModel, posthoc: PostHoc, likelihood: Likelihood, beside: nn.Module | None
) -> ServedLaplace:
    """With a copy of the network at its point, which shares what it can with the one ``beside``."""
    tables = {name: value[None] for name, value in placement_of(model)(posthoc.point).items()}
    at_point = Passes(model.site_map, model.net, tables, 1).requires_grad_(False).eval()
    if beside is not None:
        _share_equal_weights(at_point.net, beside)
    return ServedLaplace(posthoc, at_point, at_point.runner, likelihood)


def _share_equal_weights(net: nn.Module, other: nn.Module) -> None:
    for mine, theirs in zip(net.modules(), other.modules(), strict=False):
        table, others = parameter_table(mine), parameter_table(theirs)
        table.update(
            {k: others[k] for k, p in table.items() if p is not None and p.equal(others[k])}
        )
