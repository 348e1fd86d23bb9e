"""Label switching: a symmetry by which each mode has a copy for every order of K labels."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._program.site import flatten, unflatten
from .joint import LogJoint
from .whitening import Affine

_MOST_TRIED = 64
"""So many choices of axes are tried for each number of labels."""
_SLACK, _RELATIVE_SLACK = 0.01, 2e-6
"""By this much, rounding may change a log density that is summed in another order."""


class Relabelling(NamedTuple):
    """The density is the same for any order of the labels along these sites' ``axes``."""

    num_labels: int
    axes: Mapping[str, tuple[int, ...]]

    @property
    def labellings(self) -> int:
        return math.factorial(self.num_labels)

    def of(self, joint: LogJoint, points: Tensor, order: Sequence[int]) -> Tensor:
        """Unconstrained ``points`` [n, D], with their labels in this order."""
        parts = unflatten(points, joint.shapes)
        for name, axes in self.axes.items():
            value = joint.sites[name].constrain(parts[name].to(joint.device_of(name)))
            for axis in axes:
                value = value.index_select(1 + axis, torch.tensor(order, device=value.device))
            parts[name] = joint.sites[name].unconstrain(value).to(points)
        return flatten(parts, len(points))

    def copies(self, joint: LogJoint, mode: Affine, draws: Tensor) -> Iterator[Affine]:
        """The mode in every labelling. The standard ``draws`` need a covariance of exactly I."""
        points = mode(draws)
        for order in itertools.permutations(range(self.num_labels)):
            moved = self.of(joint, points, order)
            root = moved.T @ draws / len(draws)
            scale = root.norm(dim=1)
            yield Affine(moved.mean(0), scale, root / scale[:, None])

    def __str__(self) -> str:
        names = ", ".join(map(repr, self.axes))
        return (
            f"The posterior's modes are relabellings of each other: the {self.num_labels} entries "
            f"of {names} fit as well in any order. Predictions are not affected, but one entry's "
            "summary means nothing. To order them, give one site an increasing prior, such as "
            "TransformedDistribution(prior, OrderedTransform()); or sort each draw by it."
        )


def find_relabelling(joint: LogJoint, mode: Affine, draws: Tensor) -> Relabelling | None:
    """A relabelling that keeps the density at some of the mode's ``draws``, and leaves the mode."""
    points = mode(draws[:2])
    shapes = {name: value.shape for name, value in joint.constrain(mode.loc)[0].items()}
    moves = []
    for candidate in _candidates(shapes):
        labels = list(range(candidate.num_labels))
        rolled, swapped = labels[1:] + labels[:1], [1, 0, *labels[2:]]  # These two make any order.
        centre = candidate.of(joint, mode.loc[None], rolled)
        if centre.isfinite().all() and not mode.covers(centre):
            moves.append((candidate, [candidate.of(joint, points, o) for o in (rolled, swapped)]))
    if not moves:
        return None
    moved = [part for _, parts in moves for part in parts]
    here, *there = joint(torch.cat([points, *moved]), grad=False).log_prob.split(len(points))
    keeps = (torch.stack(there) - here).abs() < _SLACK + _RELATIVE_SLACK * here.abs()
    for (candidate, _), is_symmetry in zip(moves, keeps.view(len(moves), -1).all(1), strict=True):
        if is_symmetry:
            return candidate
    return None


def _candidates(shapes: Mapping[str, Sequence[int]]) -> Iterator[Relabelling]:
    """For each length, choices among the axes that have it. Those with the most come first."""
    for count in sorted({length for shape in shapes.values() for length in shape if length > 1}):
        places = [
            (name, axis)
            for name, shape in shapes.items()
            for axis, length in enumerate(shape)
            if length == count
        ]
        choices = itertools.chain.from_iterable(
            itertools.combinations(places, size) for size in range(len(places), 0, -1)
        )
        for chosen in itertools.islice(choices, _MOST_TRIED):
            by_site = itertools.groupby(chosen, lambda place: place[0])
            yield Relabelling(
                count, {name: tuple(axis for _, axis in own) for name, own in by_site}
            )
