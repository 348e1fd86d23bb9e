"""``export``: the draws that ``predict`` would make, and their mixture, as one module."""

import copy
import inspect
import warnings
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Self, cast

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution

from .._core.distributions import mixture_moments
from .._core.prediction import NO_REFERENCE, ClassPrediction, class_log_probs, class_sums
from .._core.processes import GLOBAL_STATE, Seed, seed_from
from .._core.targets import unwrap
from .._core.tensors import Data
from .._core.widening import added_variance, mean_of, variance_of
from .._program.calling import placement_of
from .._program.program import DirectProgram, Sample
from ..network.lifted import LiftedModel
from ..network.likelihood import Likelihood
from ..prediction.batches import BatchPredictor
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..prediction.plan import Plan
from .doubting import Doubting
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
        samples = list(BatchPredictor(fit, num_samples, Plan(seed_from(seed))).stream((None,), {}))
        groups = groupby(samples, lambda sample: sample.member or 0)
        members = [
            _member(fit.members[i], list(group), site, unfamiliarity and number == 0)
            for number, (i, group) in enumerate(groups)
        ]
        like = members[0].likelihood.temperature
        weights = like.new_tensor([sample.weight for sample in samples])
        return Served(members, weights, unfamiliarity).requires_grad_(False).eval()


def _member(fit: Fit, samples: Sequence[Sample], site: str | None, unfamiliarity: bool) -> "Member":
    assert fit.lifted is not None
    model, heads = fit.lifted, list(fit.heads)
    if site is not None and site not in heads:
        raise ValueError(f"There is no site {site!r} to export. The model has {heads}.")
    place, doubt, site = placement_of(model), fit.doubt(unfamiliarity), site or heads[0]
    if unfamiliarity and (doubt is None or doubt.familiarity is None):
        raise ValueError(NO_REFERENCE)
    if doubt is not None and doubt.is_linear and not fit.is_retrofit:
        raise TypeError("A model from retrofit can be exported only with its own guide.")
    if doubt is not None and unfamiliarity and doubt.caveat:
        warnings.warn(doubt.caveat, stacklevel=4)
    likelihood = copy.deepcopy(model.likelihood).to(place.device, place.precise.dtype)
    draws = [
        cast(DirectProgram, s.program).values(s) for s in samples[: 1 if fit.is_retrofit else None]
    ]
    if doubt is not None and fit.is_retrofit:
        normals = [sample.normal for sample in samples if sample.normal is not None]
        anchor = Doubting(model, doubt, draws[0], likelihood, None)
        return Member(None, likelihood, site, anchor, torch.stack(normals) if normals else None)
    tables = {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}
    passes = Passes(model.site_map, model.net, tables, len(draws))
    if doubt is None or not (unfamiliarity or site in doubt.heads):
        return Member(passes, likelihood, site)
    doubting = Doubting(model, doubt, place(doubt.values), likelihood, passes.net)
    return Member(passes, likelihood, site, doubting)


class Moments(NamedTuple):
    """One pass's draws [S, N, ...]: log probabilities, or means with their ``variance``.

    Widening has ``added`` part of that. ``binary`` says that there is one binary label.
    """

    first: Tensor
    variance: Tensor | None
    added: Tensor | None
    binary: bool


class Member(nn.Module):
    """One network with its likelihood. A retrofit has no ``passes`` besides its ``doubting``'s."""

    normals: Tensor | None

    def __init__(
        self,
        passes: Passes | None,
        likelihood: Likelihood,
        site: str,
        doubting: Doubting | None = None,
        normals: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.passes, self.likelihood, self.site, self.doubting = passes, likelihood, site, doubting
        self.register_buffer("normals", normals)

    def forward(self, x: Data) -> tuple[list[Moments], Tensor | None]:
        """Each pass's moments, and any unfamiliarity."""
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            with GLOBAL_STATE, pyro.validation_enabled(False):  # It would read the values.
                return self._moments(x)
        return self._moments(x)

    def _moments(self, x: Data) -> tuple[list[Moments], Tensor | None]:
        plan, unfamiliarity = None, None
        if (doubting := self.doubting) is not None:
            look, reading = doubting(x)
            plan = doubting.doubt.heads.get(self.site)
            if doubting.familiarity is not None:
                unfamiliarity = doubting.familiarity(look.features, reading.doubt)
        outputs, count = ([look.output], 1) if self.passes is None else self.passes.outputs(x)
        found = []
        for output in outputs:
            base = self._distribution(output)
            if plan is not None:
                head, spread = self.likelihood.heads()[self.site], reading.spreads[self.site]
                base = plan.applied(spread, base, head, self.normals, count)
            logs = class_log_probs(base)
            parts: Data = logs, None, None
            if logs is None:
                parts = mean_of(base), variance_of(base), added_variance(base)
            if self.normals is None:
                parts = tuple(t if t is None else t.reshape(count, -1, *t.shape[1:]) for t in parts)
            found.append(Moments(parts[0], parts[1], parts[2], isinstance(base, Bernoulli)))
        return found, unfamiliarity

    def _distribution(self, output: Data) -> Distribution:
        likelihood = self.likelihood
        head, output, *_ = likelihood.parts(likelihood.tensor_of(output), None)[self.site]
        return unwrap(head(output))


class Served(nn.Module):
    """Mixes the draws of its ``members`` as ``predict`` does."""

    weights: Tensor

    def __init__(self, members: Sequence[Member], weights: Tensor, unfamiliarity: bool) -> None:
        super().__init__()
        self.members, self.count = nn.ModuleList(members), 3 + unfamiliarity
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
        found = [member(x) for member in self.members]
        mixed = self._mixed([each for moments, _ in found for each in moments])
        return (*mixed, found[0][1])[: self.count]

    def _mixed(self, each: Sequence[Moments]) -> tuple[Tensor, Tensor, Tensor]:
        firsts, variances, _, binary = zip(*each, strict=True)
        if variances[0] is not None:
            parts = (torch.zeros_like(m.first) if m.added is None else m.added for m in each)
            widened = any(m.added is not None for m in each)
            added = torch.tensordot(self.weights, torch.cat(list(parts)), 1) if widened else 0.0
            mean, noise, apart = mixture_moments(
                self.weights, torch.cat(firsts), torch.cat(variances), added
            )
            return mean, noise + apart, apart
        sums, dim = (
            class_sums(self.weights, torch.cat(firsts)),
            None if binary[0] else self.class_dim,
        )
        mixed = ClassPrediction(*sums, self.weights, None, dim)
        return mixed.mean, mixed.uncertainty, mixed.disagreement
