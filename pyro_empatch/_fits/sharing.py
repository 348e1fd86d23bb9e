"""Which guide belongs with a network's backbone."""

import warnings
from dataclasses import dataclass

from torch import nn

from .._family import Stamp
from .._model import Model, bind, lifted_in

_KEY = "_empatch_fitted"


@dataclass(frozen=True)
class _Fitted:
    """What a guide and its network were like when they were fitted or loaded together."""

    guide: Stamp
    points: Stamp
    batches: int


def mark_fitted(model: Model, guide: object, fitted: bool = True) -> None:
    lifted = lifted_in(model)
    if lifted is not None and isinstance(guide, nn.Module):
        runner = bind(lifted)
        stamps = Stamp(guide.parameters()), Stamp(runner.points.values())
        vars(guide)[_KEY] = _Fitted(*stamps, runner.batches_seen()) if fitted else None


def was_fitted(guide: nn.Module) -> bool:
    return _KEY in vars(guide)


def warn_if_refitted(model: Model, guide: nn.Module) -> None:
    then, lifted = vars(guide).get(_KEY), lifted_in(model)
    if lifted is None:
        return
    runner, own = bind(lifted), lifted_in(getattr(guide, "model", None) or model)
    if own is not None and own.net is not lifted.net:
        points = Stamp(bind(own).points.values()) if then is None else then.points
        if not points.matches(runner.points.values()):
            warnings.warn(
                "This guide was built for another model, whose network has different weights. "
                "Pass guide.model.",
                stacklevel=2,
            )
            return
    if then is None:
        return
    # One batch may only have been a look at the loss.
    same = abs(runner.batches_seen() - then.batches) <= 1 and then.points.matches(
        runner.points.values()
    )
    if not same and then.guide.matches(guide.parameters()):
        warnings.warn(
            "The network's point estimates or running statistics have been fitted again since "
            "this guide was, so the two no longer belong together. To compare guides, give each "
            "its own network: lift(copy.deepcopy(net), ...).",
            stacklevel=2,
        )
