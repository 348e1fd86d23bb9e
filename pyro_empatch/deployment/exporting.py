"""``export``: the draws that ``predict`` would make, and their mixture, as one module."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self, cast

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution

from .._core.distributions import class_log_probs, epistemic_variance
from .._core.foreign import parameter_table
from .._core.processes import GLOBAL_STATE, Seed, seed_from
from .._core.targets import unwrap
from .._core.tensors import Data, Nest
from .._program.calling import placement_of
from .._program.direct import DirectProgram
from .._program.program import Sample
from ..laplace.serving import ServedLaplace
from ..network.lifted import LiftedModel, is_linearised
from ..network.likelihood import Likelihood
from ..network.posthoc import PostHoc
from ..prediction.averaging import class_sums
from ..prediction.densities import mixture_moments
from ..prediction.draws import Draws, MemberDraws
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from ..prediction.result import NO_REFERENCE, ClassPrediction
from .passes import Passes


def export(
    model: LiftedModel,
    guide: Source,
    *,
    num_samples: int | None = None,
    seed: Seed = 0,
    site: str | None = None,
    unfamiliarity: bool = False,
) -> nn.Module:
    """A frozen copy of the fit, for ``torch.export``, ``torch.compile`` and ONNX.

    It takes what the network takes, and returns the ``mean``, ``uncertainty`` and ``disagreement``
    of ``predict`` with the same arguments, differentiably. It holds the shared weights once, and
    runs all draws in one pass unless the network's code rules that out.

    :param unfamiliarity: return that too, as a fourth output.
    """
    fit = resolve(model, guide)
    fit.require_direct("export")
    with torch.inference_mode(False), torch.no_grad(), GLOBAL_STATE:
        draws = Draws(fit, num_samples, seed=seed_from(seed), unfamiliarity=unfamiliarity)
        members, weights = [], []
        for number, member in enumerate(draws.members):
            samples = list(member.samples((None,), {}))
            members.append(_member(member, samples, site, unfamiliarity and number == 0))
            weights += _weights_of(samples, members[-1].normals)
        like = members[0].likelihood.temperature
        return Served(members, like.new_tensor(weights), unfamiliarity).requires_grad_(False).eval()


def _weights_of(samples: Sequence[Sample], normals: Tensor | None) -> list[float]:
    if normals is None:
        return [sample.weight for sample in samples]
    return [samples[0].weight / len(normals)] * len(normals)


def _member(
    draws: MemberDraws, samples: Sequence[Sample], site: str | None, unfamiliarity: bool
) -> "Member":
    program, posthoc = cast(DirectProgram, draws.program), draws.posthoc
    model, heads = program.model, list(draws.fit.heads)
    if site is not None and site not in heads:
        raise ValueError(f"There is no site {site!r} to export. The model has {heads}.")
    if unfamiliarity and (posthoc is None or not posthoc.scores_rows):
        raise ValueError(NO_REFERENCE)
    if posthoc is None and is_linearised(model):
        raise TypeError("A model from retrofit can be exported only with its own guide.")
    if posthoc is not None and unfamiliarity and posthoc.caveat:
        warnings.warn(posthoc.caveat, stacklevel=4)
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


class Served(nn.Module):
    """Mixes the draws of its ``members`` as ``predict`` does."""

    weights: Tensor

    def __init__(self, members: Sequence[Member], weights: Tensor, unfamiliarity: bool) -> None:
        super().__init__()
        self.members, self.count = nn.ModuleList(members), 4 if unfamiliarity else 3
        self.register_buffer("weights", weights)
        likelihood, site = members[0].likelihood, members[0].site
        passes = next(module for module in members[0].modules() if isinstance(module, Passes))
        self.class_dim = likelihood.heads()[site].class_dim
        self.inputs = (
            ()
            if isinstance(passes.net, torch.jit.ScriptModule)
            else tuple(inspect.signature(passes.net.forward).parameters)
        )

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    def forward(self, x: Data = None, *more: Data, **named: Data) -> tuple[Tensor, ...]:
        if named:
            x = {**dict(zip(self.inputs, () if x is None else (x, *more), strict=False)), **named}
        elif more:
            x = (x, *more)
        results = [member(x) for member in self.members]
        mixed = self._mixed([moments for by_pass, _ in results for moments in by_pass])
        _, unfamiliarity = results[0]
        return (*mixed, unfamiliarity)[: self.count]

    def _mixed(self, passes: Sequence[Moments]) -> tuple[Tensor, Tensor, Tensor]:
        values = torch.cat([moments.values for moments in passes])
        variances = [moments.variance for moments in passes if moments.variance is not None]
        if not variances:
            class_dim = None if passes[0].binary else self.class_dim
            mixed = ClassPrediction(
                *class_sums(self.weights, values), self.weights, None, class_dim
            )
            return mixed.mean, mixed.uncertainty, mixed.disagreement
        added: Tensor | float = 0.0
        if any(moments.epistemic is not None for moments in passes):
            parts = [
                torch.zeros_like(m.values) if m.epistemic is None else m.epistemic for m in passes
            ]
            added = torch.tensordot(self.weights, torch.cat(parts), 1)
        mean, aleatoric, epistemic = mixture_moments(
            self.weights, values, torch.cat(variances), added
        )
        return mean, aleatoric + epistemic, epistemic


def mean_of(distribution: Distribution) -> Tensor:
    """The mean, in a form that can be traced: torch's own for a t reads its values."""
    return distribution.loc if isinstance(distribution, dist.StudentT) else distribution.mean


def variance_of(distribution: Distribution) -> Tensor:
    """The variance, in a form that can be traced."""
    if isinstance(distribution, dist.StudentT):
        freedom = distribution.df
        return distribution.scale.square() * freedom / (freedom - 2).clamp_min(0)
    return distribution.variance


def _share_equal_weights(net: nn.Module, other: nn.Module) -> None:
    for mine, theirs in zip(net.modules(), other.modules(), strict=False):
        table, others = parameter_table(mine), parameter_table(theirs)
        table.update(
            {k: others[k] for k, p in table.items() if p is not None and p.equal(others[k])}
        )
