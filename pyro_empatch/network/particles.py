"""Distributions for Pyro's observed site: over several particles, and with scored targets."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint

from .._core.targets import Targets


def split_particles(
    values: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]
) -> tuple[torch.Size, list[Mapping[str, Tensor]]]:
    """The particles' shape, left of the data plate, and each particle's weights."""
    extra = [value.shape[: value.dim() - len(shapes[name])] for name, value in values.items()]
    if not any(extra):
        return torch.Size(), [values]
    particles = max(extra, key=torch.Size.numel)
    flat = {name: value.reshape(-1, *shapes[name]) for name, value in values.items()}
    draws: list[Mapping[str, Tensor]] = [
        {name: value[i % len(value)] for name, value in flat.items()}
        for i in range(particles.numel())
    ]
    if len(draws) == 1:
        return torch.Size(), draws
    return (particles[:-1] if particles[-1] == 1 else particles), draws


class Particles(TorchDistribution):
    """One distribution over the rows for each particle, stacked."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}

    def __init__(self, parts: Sequence[TorchDistribution], shape: torch.Size) -> None:
        self.parts = parts
        super().__init__(shape + parts[0].batch_shape, parts[0].event_shape, validate_args=False)

    @property
    def support(self) -> Constraint:
        return self.parts[0].support

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        draws = torch.stack([part.sample(sample_shape) for part in self.parts], len(sample_shape))
        return draws.reshape(self.shape(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        values = value.expand(self.shape()).reshape(len(self.parts), -1, *self.event_shape)
        log_probs = [part.log_prob(row) for part, row in zip(self.parts, values, strict=True)]
        return torch.stack(log_probs).reshape(self.batch_shape)


class Scored(TorchDistribution):
    """``predicted``, but for its ``value``, at which the rows' log-likelihoods are ``rows``."""

    arg_constraints: ClassVar[dict[str, Constraint]] = {}

    def __init__(self, predicted: Distribution, targets: Targets, rows: Tensor) -> None:
        self.predicted, self.targets, self.rows = predicted, targets, rows
        values = targets.values
        self.value = values if isinstance(values, Tensor) else rows.new_zeros(rows.shape[-1])
        super().__init__(rows.shape, self.value.shape[1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Scored":
        twin = Scored(self.predicted, self.targets, self.rows.expand(torch.Size(batch_shape)))
        twin.value = self.value
        return twin

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.predicted.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.rows if value is self.value else self.predicted.log_prob(value)
