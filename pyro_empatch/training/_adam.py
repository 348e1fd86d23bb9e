"""Torch's fused Adam, less the Python around it, which is a third of a small network's step."""

import torch
from torch import Tensor

from .._foreign import fused_adam


class Adam(torch.optim.Adam):
    """For real parameters of one type, on one CPU or GPU. Its state is that of torch's."""

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [weight for weight in group["params"] if weight.grad is not None]
            if weights:
                fused_adam(weights, [self.state[w] or self._begin(w) for w in weights], group)

    def _begin(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        state["step"] = weight.new_zeros((), dtype=torch.float32)
        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        return state
