"""Vectorised particles for networks that cannot broadcast over their weights."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions.constraints import Constraint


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
        each = [part.log_prob(row) for part, row in zip(self.parts, values, strict=True)]
        return torch.stack(each).reshape(self.batch_shape)
