"""Notice when two guides have been fitted on one backbone."""

import uuid
import warnings
import weakref
from typing import Any

from torch import nn

from ._lifted import LiftedModel

_latest_fit: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()
_MARK = "_empatch_fit"


def mark_fitted(model: Any, guide: Any) -> None:
    """Record that the network's shared state now goes with ``guide``."""
    if not isinstance(model, LiftedModel) or not isinstance(guide, nn.Module):
        return
    if model._trainable() or model._statistics:
        _latest_fit[model.net] = vars(guide)[_MARK] = uuid.uuid4().hex


def warn_if_refitted(model: Any, guide: Any) -> None:
    mark = getattr(guide, "__dict__", {}).get(_MARK)
    if mark and isinstance(model, LiftedModel) and _latest_fit.get(model.net, mark) != mark:
        warnings.warn(
            "The network's point estimates or running statistics have been fitted again since "
            "this guide was, so the two no longer belong together. To compare guides, give each "
            "its own network: lift(copy.deepcopy(net), ...).",
            stacklevel=2,
        )
