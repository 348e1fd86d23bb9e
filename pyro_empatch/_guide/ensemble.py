"""Whole fits, gathered into one guide."""

import torch
from torch import Tensor, nn

from .._model import Model


class GuideEnsemble(nn.Module):
    """What ``gather`` returns: ``members`` as ``(model, guide)`` pairs, and their ``weights``."""

    weights: Tensor

    def __init__(self, members: list[tuple[Model, object]], weights: Tensor) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("weights", weights)
        parts = (part for pair in members for part in pair if isinstance(part, nn.Module))
        self._parts = nn.ModuleList(dict.fromkeys(parts))

    def forward(self, *args: object, **kwargs: object) -> None:
        raise TypeError(
            "Each member of an ensemble has its own model, which Pyro's own tools cannot switch "
            "between. Use predict, evaluate or to_arviz, or train ensemble.members one by one."
        )

    def __repr__(self) -> str:
        weights = torch.round(self.weights, decimals=3).tolist()
        return f"GuideEnsemble: {len(self.members)} fits, weights {weights}"
