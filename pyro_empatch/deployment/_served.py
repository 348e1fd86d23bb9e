"""The exported module, which mixes the draws' predictions.

A small network's pass takes microseconds, so tensors are read from their tables and not through
``nn.Module``'s attribute lookup.
"""

import inspect
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from .._data import Data
from .._foreign import buffer_table
from .._model import Likelihood, Moments, moments_of
from ._passes import Passes

_TINY = 1e-30


class Member(nn.Module):
    """One network with its likelihood."""

    def __init__(self, passes: Passes, likelihood: Likelihood, site: str) -> None:
        super().__init__()
        self.passes, self.likelihood = passes, likelihood
        self.parts = passes, likelihood, site

    def moments(self, x: Data) -> Moments:
        """For each draw and row, as [S, N, ...]."""
        passes, likelihood, site = self.parts
        outputs, count = passes.outputs(x)
        each = [moments_of(likelihood, output, site) for output in outputs]
        mean, variance, is_binary = each[0] if len(each) == 1 else _joined(each)
        shape = (count * len(each), -1, *mean.shape[1:])
        return Moments(
            mean.reshape(shape),
            variance if variance is None else variance.reshape(shape),
            is_binary,
        )


class Served(nn.Module):
    def __init__(self, members: Sequence[Member], weights: Tensor) -> None:
        super().__init__()
        self.members, self.each = nn.ModuleList(members), tuple(members)
        self.register_buffer("weights", weights[:, None, None])
        passes, likelihood, site = members[0].parts
        self.class_dim = likelihood.heads()[site].class_dim
        self.inputs = (
            ()
            if isinstance(passes.net, torch.jit.ScriptModule)
            else tuple(inspect.signature(passes.net.forward).parameters)
        )

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode."""
        return super().train(False)

    def forward(self, x: Data = None, *more: Data, **named: Data) -> tuple[Tensor, Tensor, Tensor]:
        if named:
            x = {**dict(zip(self.inputs, () if x is None else (x, *more), strict=False)), **named}
        elif more:
            x = (x, *more)
        each = [member.moments(x) for member in self.each]
        means, variances, is_binary = each[0] if len(each) == 1 else _joined(each)
        weights = buffer_table(self)["weights"]
        if means.dim() != 3:
            weights = weights.view(-1, *[1] * (means.dim() - 1))
        weighted = weights * means
        mean = weighted.sum(0)
        if variances is not None:
            disagreement = (weights * (means - mean).square()).sum(0)
            return mean, (weights * variances).sum(0) + disagreement, disagreement
        logs = mean.clamp_min(_TINY).log_()
        disagreement = (weighted * (means.clamp_min(_TINY).log_() - logs)).sum((0, -1)).relu_()
        entropy = (mean * logs).sum(-1).neg_()
        if is_binary:
            return mean[..., 1], entropy, disagreement
        return mean if mean.dim() == 2 else mean.movedim(-1, self.class_dim), entropy, disagreement


def _joined(each: Sequence[Moments]) -> Moments:
    variances = [own.variance for own in each if own.variance is not None]
    mean = torch.cat([own.mean for own in each])
    return Moments(mean, torch.cat(variances) if variances else None, each[0].is_binary)
