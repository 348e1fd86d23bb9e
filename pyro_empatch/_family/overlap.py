"""The exact mixture density, as a correction to the drawn component's density."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .coupling import Slots
from .mixture import Mixture


def log_overlap(mixture: Mixture, draws: Iterable[tuple[Slots, Tensor, Tensor, Tensor]]) -> Tensor:
    """log q(θ) − log N(θ; M_k, σ²), summed over the independent draws, for each particle.

    Each item holds a site's slots, means, drawn means M_k and noise ε, where θ = M_k + σε.
    Working with (M_k − M_j)/σ rather than (θ − M_j)/σ keeps the term j = k exactly zero.
    """
    ratios: dict[int, Tensor] = {}
    for slots, means, drawn, noise in draws:
        particles = drawn.shape[: drawn.dim() - means.dim() + 1]
        gap = (drawn.unsqueeze(len(particles)) - means) / mixture.sigma
        terms = -gap * (0.5 * gap + noise.unsqueeze(len(particles)))
        terms = terms.reshape(particles.numel(), len(means), slots.count, -1).sum(-1)
        ratios[slots.start] = ratios.get(slots.start, 0) + terms
    ratio = torch.cat(list(ratios.values()), -1)
    return (ratio + mixture.weights.log().to(ratio)[:, None]).logsumexp(1).sum(-1)
