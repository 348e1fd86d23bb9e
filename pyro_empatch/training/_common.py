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
        parts = self.parameter.detach().split(sizes)
        self._views = [
            part.view(m.shape[1:]).expand_as(m) for part, m in zip(parts, means, strict=True)
        ]

    def gather(self) -> None:
        grads = (torch.zeros_like(m) if m.grad is None else m.grad for m in self.means)
        self.parameter.grad = torch.cat([grad.reshape(len(grad), -1) for grad in grads], 1).sum(0)

    @torch.no_grad()
    def share(self) -> None:
        add_each(self.means, self._views, 1)
        self.parameter.zero_()
