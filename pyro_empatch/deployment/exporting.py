"""``export``: the draws that ``predict`` would make, and their mixture, as one module."""

import copy
import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Self, cast

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, StudentT

from .._core.distributions import mixture_moments
from .._core.prediction import ClassPrediction, class_log_probs, class_sums
from .._core.processes import GLOBAL_STATE, Seed, seed_from
from .._core.targets import unwrap
from .._core.tensors import Data
from .._program.calling import placement_of
from .._program.program import DirectProgram, Sample
from ..network.lifted import LiftedModel
from ..network.likelihood import Likelihood
from ..prediction.batches import BatchPredictor
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..prediction.plan import Plan
from .passes import Chain, Passes, is_chain


def export(
    model: LiftedModel,
    guide: Source,
    *,
    num_samples: int | None = None,
    seed: Seed = 0,
    site: str | None = None,
) -> nn.Module:
    """A frozen copy of the fit, for ``torch.export``, ``torch.compile`` and ONNX.

    It takes what the network takes, and returns the ``mean``, ``uncertainty`` and ``disagreement``
    of ``predict`` with the same arguments, differentiably. It holds the shared weights once, and
    runs all draws in one pass unless the network's code rules that out.
    """
    fit = resolve(model, guide)
    fit.require_direct("export")
    with torch.inference_mode(False), torch.no_grad(), GLOBAL_STATE:
        samples = list(BatchPredictor(fit, num_samples, Plan(seed_from(seed))).stream((None,), {}))
        groups = groupby(samples, lambda sample: sample.member or 0)
        members = [_member(fit.members[i], list(group), site) for i, group in groups]
        like = members[0].likelihood.temperature
        weights = like.new_tensor([sample.weight for sample in samples])
        return Served(members, weights).requires_grad_(False).eval()


def _member(fit: Fit, samples: Sequence[Sample], site: str | None) -> "Member":
    assert fit.lifted is not None
    model, heads = fit.lifted, list(fit.heads)
    if site is not None and site not in heads:
        raise ValueError(f"There is no site {site!r} to export. The model has {heads}.")
    draws, place = (
        [cast(DirectProgram, sample.program).values(sample) for sample in samples],
        placement_of(model),
    )
    tables = {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}
    kind = Chain if is_chain(model.net, tables) else Passes
    likelihood = copy.deepcopy(model.likelihood).to(place.device, place.precise.dtype)
    return Member(kind(model.site_map, model.net, tables, len(draws)), likelihood, site or heads[0])


class Member(nn.Module):
    """One network with its likelihood."""

    def __init__(self, passes: Passes, likelihood: Likelihood, site: str) -> None:
        super().__init__()
        self.passes, self.likelihood, self.site = passes, likelihood, site

    def moments(self, x: Data) -> list[tuple[Tensor, Tensor | None, bool]]:
        """For each pass, [S, N, ...]: log probabilities and None, or means and variances.

        The last entry says whether there is one binary label.
        """
        outputs, count = self.passes.outputs(x)
        found = []
        for output in outputs:
            base, variance = self._distribution(output), None
            if (first := class_log_probs(base)) is None and isinstance(base, StudentT):
                # Torch's own moments have shapes that depend on the values.
                first, variance = (
                    base.loc,
                    base.scale.square() * base.df / (base.df - 2).clamp_min(0),
                )
            elif first is None:
                first, variance = base.mean, base.variance
            shape = (count, -1, *first.shape[1:])
            variance = None if variance is None else variance.reshape(shape)
            found.append((first.reshape(shape), variance, isinstance(base, Bernoulli)))
        return found

    def _distribution(self, output: Data) -> Distribution:
        likelihood = self.likelihood
        head, output, *_ = likelihood.parts(likelihood.tensor_of(output), None)[self.site]
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            with GLOBAL_STATE, pyro.validation_enabled(False):  # It would read the values.
                return unwrap(head(output))
        return unwrap(head(output))


class Served(nn.Module):
    """Mixes the draws of its ``members`` as ``predict`` does."""

    weights: Tensor

    def __init__(self, members: Sequence[Member], weights: Tensor) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", weights)
        passes, likelihood, site = members[0].passes, members[0].likelihood, members[0].site
        self.class_dim = likelihood.heads()[site].class_dim
        self.inputs = (
            ()
            if isinstance(passes.net, torch.jit.ScriptModule)
            else tuple(inspect.signature(passes.net.forward).parameters)
        )

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode."""
        return super().train(False)

    def forward(self, x: Data = None, *more: Data, **named: Data) -> tuple[Tensor, Tensor, Tensor]:
        if named:
            x = {**dict(zip(self.inputs, () if x is None else (x, *more), strict=False)), **named}
        elif more:
            x = (x, *more)
        each = (found for member in self.members for found in member.moments(x))  # type: ignore[operator]
        firsts, variances, binary = zip(*each, strict=True)
        if variances[0] is not None:
            mean, noise, apart = mixture_moments(
                self.weights, torch.cat(firsts), torch.cat(variances)
            )
            return mean, noise + apart, apart
        sums, dim = (
            class_sums(self.weights, torch.cat(firsts)),
            None if binary[0] else self.class_dim,
        )
        mixed = ClassPrediction(*sums, self.weights, None, dim)
        return mixed.mean, mixed.uncertainty, mixed.disagreement
