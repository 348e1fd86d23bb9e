"""Which guide belongs with a network's backbone."""

import warnings
import weakref
from dataclasses import dataclass

from torch import Tensor, nn

from .._family import Stamp
from .._model import LiftedModel, Model, bind, lifted_in, network_of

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


_estates: weakref.WeakKeyDictionary[nn.Module, tuple[Stamp, dict[str, Tensor], dict[str, Tensor]]]
_estates = weakref.WeakKeyDictionary()


def bequeath(model: LiftedModel, means: dict[str, Tensor]) -> None:
    """Keep the means with which the network's backbone was trained, for a later ``lift`` of it.

    A frozen backbone has learned nothing from them, so each of its fits starts afresh.
    """
    runner = bind(model)
    if runner.trainable_points():
        learned = {name: t.detach() for name, t in model.likelihood.named_parameters()}
        kept = {name: t.detach() for name, t in means.items()}
        _estates[model.net] = Stamp(runner.points.values()), kept, learned


def inherit(model: LiftedModel) -> None:
    """Let the model's guides go on from that fit, unless the weights have been replaced since."""
    stamp, means, learned = _estates.get(model.net, (None, {}, {}))
    if stamp is not None and stamp.matches(bind(model).points.values()):
        network_of(model).inherited = means
        for name, own in model.likelihood.named_parameters():
            if name in learned and learned[name].shape == own.shape:
                own.detach().copy_(learned[name])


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
