"""Draws from a mixture that are balanced over its components and its noise, so that few suffice."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..guide.components import Components, Noise
from .request import Request

_INDEX_SCALARS, _VALUE_SCALARS = 2**22, 2**20
"""The most components that are chosen, and the most values that are drawn, at a time."""
_BALANCED_DRAWS = 32
"""The gains' noise sums to zero over each run of so many draws."""


def balanced_gain_noise(components: Components, request: Request) -> Iterator[dict[str, Tensor]]:
    """Each draw's ε for the gains that have a σ of their own: N(0, 1), but summing to zero.

    The noise's first-order effect then cancels in the draws' mean, so that a few are enough.
    """
    special = components.special_sigmas()
    names = [name for name in components.gains() if name in special]
    sizes = [components.sites[name].shape[0] for name in names]
    generator = torch.Generator().manual_seed(request.seed + request.count)
    for start in range(0, request.count if names and request.balanced else 0, _BALANCED_DRAWS):
        count = min(_BALANCED_DRAWS, request.count - start)
        normals = torch.randn(count, sum(sizes), generator=generator, device="cpu")
        if count > 1:
            normals = (normals - normals.mean(0)) * math.sqrt(count / (count - 1))
        for row in normals.to(components.like):
            yield dict(zip(names, row.split(sizes), strict=True))


def chosen_components(
    components: Components, request: Request, noisy: bool
) -> Iterator[tuple[Tensor, float]]:
    """Each draw's components and weight."""
    slots, weights = components.num_slots, components.mixture.weights.tolist()
    used = [k for k, weight in enumerate(weights) if weight > 0]
    if request.component is not None:
        count = request.count if noisy else 1
        yield from [(torch.full((slots,), request.component, device="cpu"), 1 / count)] * count
    elif not noisy and slots * math.log(len(used)) <= math.log(request.count) + 1e-9:
        for choice in itertools.product(used, repeat=slots if len(used) > 1 else 1):
            yield (
                torch.tensor(choice, device="cpu").expand(slots),
                math.prod(weights[k] for k in choice),
            )
    else:
        generator = torch.Generator().manual_seed(request.seed)
        block = len(used) * min(max(1, _INDEX_SCALARS // (slots * len(used))), 1000)
        for start in range(0, request.count, block):
            size = min(block, request.count - start)
            uniform = torch.rand(size, slots, generator=generator, device="cpu")
            if request.balanced:  # A Latin hypercube: each slot meets each component in turn.
                uniform = (
                    uniform.argsort(0) + torch.rand(slots, generator=generator, device="cpu")
                ) / size
            for index in components.mixture.pick(uniform):
                yield index, 1 / request.count


def direct_draws(
    components: Components, request: Request, noise: Noise, chosen: Iterator[tuple[Tensor, float]]
) -> Iterator[tuple[Tensor, float, dict[str, Tensor]]]:
    """Each of the ``chosen`` components and weights with its latents, made many at a time."""
    sites, like, noisy = components.sites, components.like, components.noisy_sites(noise)
    size = sum(math.prod(sites[name].shape) for name in {*noisy, *components.patch})
    balanced, seeds = balanced_gain_noise(components, request), itertools.count(request.seed)

    def normals() -> dict[str, Tensor]:
        given, seed = next(balanced, {}), next(seeds)
        if rest := [name for name in components.keys if name in noisy and name not in given]:
            generator = torch.Generator(like.device).manual_seed(seed)
            given |= {k: like.new_empty(sites[k].shape).normal_(generator=generator) for k in rest}
        return given

    while block := list(itertools.islice(chosen, max(_VALUE_SCALARS // size, 1))):
        index = torch.stack([indices for indices, _ in block]).to(like.device)
        by_draw = [normals() for _ in block]
        given = {name: torch.stack([one[name] for one in by_draw]) for name in noisy}
        values = components.draw(index, noise=noise, given=given, stacked=True).values
        rows = zip(*(sites[k].constrain(free).unbind() for k, free in values.items()), strict=True)
        for row_index, (_, weight), row in zip(index, block, rows, strict=True):
            yield row_index, weight, dict(zip(values, row, strict=True))
