"""Observations that a hand-written model masks out may be NaN."""

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from .._foreign import mask_of
from .._predictive import filler_for


class FillMasked(Messenger):
    """Pyro applies the mask last, so a NaN under it would fail validation or reach a gradient."""

    def _pyro_sample(self, msg: Message) -> None:
        value, mask = msg["value"], mask_of(msg)
        if msg["is_observed"] and isinstance(mask, Tensor) and value.is_floating_point():
            mask = mask.view(mask.shape + (1,) * msg["fn"].event_dim)
            if (hidden := value.isnan() & ~mask).any():
                msg["value"] = torch.where(hidden, filler_for(msg["fn"], value), value)
