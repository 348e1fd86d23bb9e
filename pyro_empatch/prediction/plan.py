"""Which draws a call makes from a mixture."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.tensors import default_device, is_count
from .._family.components import Components, Noise
from .._family.whitening import balanced_normals

MOST_DRAWS = 1_000_000
_PLAN_SIZE, _BLOCK_SIZE = 2**22, 2**20
_BALANCED_DRAWS = LOGIT_DRAWS = 32


@dataclass(frozen=True)
class Plan:
    """Which draws to make.

    :param exact: allow fewer, unequally weighted draws where that is exact or better balanced.
    :param component: draw only this component; with ``centres``, once and without its noise.
    :param unfamiliarity: let the program measure that too.
    """

    seed: int
    count: int = 1
    exact: bool = True
    balanced: bool = True
    component: int | None = None
    centres: bool = False
    unfamiliarity: bool = False

    def __post_init__(self) -> None:
        if not is_count(self.count):
            raise ValueError(f"num_samples must be a whole number, at least 1, not {self.count!r}.")
        if self.count > MOST_DRAWS:
            raise ValueError(f"num_samples may be at most {MOST_DRAWS:,}, not {self.count:,}.")


def balanced_gain_noise(components: Components, plan: Plan) -> Iterator[dict[str, Tensor]]:
    """Each draw's ε for the gains that have a σ of their own: N(0, 1), but summing to zero.

    The noise's first-order effect then cancels in the draws' mean, so that a few are enough.
    """
    special = components.special_sigmas()
    names = [name for name in components.gains() if name in special]
    sizes = [components.sites[name].shape[0] for name in names]
    generator = torch.Generator().manual_seed(plan.seed + plan.count)
    for start in range(0, plan.count if names and plan.balanced else 0, _BALANCED_DRAWS):
        count = min(_BALANCED_DRAWS, plan.count - start)
        normals = torch.randn(count, sum(sizes), generator=generator, device="cpu")
        if count > 1:
            normals = (normals - normals.mean(0)) * math.sqrt(count / (count - 1))
        for row in normals.to(components.like):
            yield dict(zip(names, row.split(sizes), strict=True))


def logit_normals(count: int, width: int, seed: int) -> Iterator[Tensor]:
    """Standard normal vectors in opposite pairs, but for a last zero if their ``count`` is odd."""
    generator = torch.Generator().manual_seed(seed)
    for start in range(0, count - 1, 1024):
        with default_device(torch.device("cpu")):
            normals = balanced_normals(min(count - start, 1024), width, generator)
        yield from normals
    if count % 2:
        yield torch.zeros(width, dtype=torch.float64, device="cpu")


def planned_components(
    components: Components, plan: Plan, noisy: bool
) -> Iterator[tuple[Tensor, float]]:
    """Each draw's components and weight."""
    slots, weights = components.num_slots, components.mixture.weights.tolist()
    used = [k for k, weight in enumerate(weights) if weight > 0]
    if plan.component is not None:
        count = plan.count if noisy else 1
        yield from [(torch.full((slots,), plan.component, device="cpu"), 1 / count)] * count
    elif not noisy and slots * math.log(len(used)) <= math.log(plan.count) + 1e-9:
        for choice in itertools.product(used, repeat=slots if len(used) > 1 else 1):
            yield (
                torch.tensor(choice, device="cpu").expand(slots),
                math.prod(weights[k] for k in choice),
            )
    else:
        generator = torch.Generator().manual_seed(plan.seed)
        block = len(used) * min(max(1, _PLAN_SIZE // (slots * len(used))), 1000)
        for start in range(0, plan.count, block):
            size = min(block, plan.count - start)
            uniform = torch.rand(size, slots, generator=generator, device="cpu")
            if plan.balanced:  # A Latin hypercube: each slot meets each component in turn.
                uniform = (
                    uniform.argsort(0) + torch.rand(slots, generator=generator, device="cpu")
                ) / size
            for index in components.mixture.pick(uniform):
                yield index, 1 / plan.count


def direct_draws(
    components: Components, plan: Plan, noise: Noise, chosen: Iterator[tuple[Tensor, float]]
) -> Iterator[tuple[Tensor, float, dict[str, Tensor]]]:
    """Each of the ``chosen`` components and weights with its latents, made many at a time."""
    sites, like, noisy = components.sites, components.like, components.noisy_sites(noise)
    size = sum(math.prod(sites[name].shape) for name in {*noisy, *components.patch})
    balanced, seeds = balanced_gain_noise(components, plan), itertools.count(plan.seed)

    def normals() -> dict[str, Tensor]:
        given, seed = next(balanced, {}), next(seeds)
        if rest := [name for name in components.keys if name in noisy and name not in given]:
            generator = torch.Generator(like.device).manual_seed(seed)
            given |= {k: like.new_empty(sites[k].shape).normal_(generator=generator) for k in rest}
        return given

    while block := list(itertools.islice(chosen, max(_BLOCK_SIZE // size, 1))):
        index = torch.stack([each for each, _ in block]).to(like.device)
        each = [normals() for _ in block]
        given = {name: torch.stack([one[name] for one in each]) for name in noisy}
        values = components.draw(index, noise=noise, given=given, stacked=True).values
        rows = zip(*(sites[k].constrain(free).unbind() for k, free in values.items()), strict=True)
        for row_index, (_, weight), row in zip(index, block, rows, strict=True):
            yield row_index, weight, dict(zip(values, row, strict=True))
