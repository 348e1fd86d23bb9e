"""Let the components learn what they have in common together."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._foreign import add_each


class CommonStep:
    """One more parameter for the optimiser, whose step every component then takes.

    A component sees only a K-th of the rows, so alone it learns slowly, and the optimiser's noise
    drives it from the others. This gets the sum of their gradients, which is what the plain
    network's weight would get. It changes the path of training, and not its objective.
    """

    def __init__(self, means: Sequence[Tensor]) -> None:
        self.means, sizes = means, [each[0].numel() for each in means]
        self.parameter = nn.Parameter(means[0].new_zeros(sum(sizes)))
        self._step, self._gradient = self.parameter.detach(), torch.zeros_like(self.parameter)
        self._values = [each.detach() for each in means]
        self._views, self._sums = (
            [part.view(m.shape[1:]) for part, m in zip(flat.split(sizes), means, strict=True)]
            for flat in (self._step, self._gradient)
        )
        self._views = [part.expand_as(m) for part, m in zip(self._views, means, strict=True)]

    def gather(self) -> None:
        for means, total in zip(self.means, self._sums, strict=True):
            if means.grad is None:
                total.zero_()
            else:
                torch.sum(means.grad, 0, out=total)
        self.parameter.grad = self._gradient

    def share(self) -> None:
        add_each(self._values, self._views, 1)
        self._step.zero_()
