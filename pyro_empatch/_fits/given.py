"""Give a model values for its latents, and check that they are the model's."""

import difflib
import warnings
from collections.abc import Mapping

import torch
from pyro import poutine
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.runtime import Message
from torch import Tensor

from .._model import OBSERVED, sample_nodes

_GIVEN = "empatch_given"


class Given(ConditionMessenger):
    """``poutine.condition``, but for deterministic and observed sites, which the model decides."""

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.data and not msg["is_observed"]:
            msg["value"], msg["is_observed"] = self.data[msg["name"]], True
            msg["infer"] = msg["infer"] | {_GIVEN: True}


def warn_about_priors(free: Mapping[str, Message], site: str | None) -> None:
    """A global latent that the samples lack is drawn from its prior."""
    names = list(free)
    for name in names[: names.index(site or OBSERVED)] if (site or OBSERVED) in free else ():
        if not free[name]["cond_indep_stack"]:
            warnings.warn(
                f"The samples lack {name!r}, so it is drawn from its prior.", stacklevel=2
            )


def check_names(values: Mapping[str, Tensor], trace: poutine.Trace) -> None:
    nodes = sample_nodes(trace)
    for name, value in values.items():
        if name not in nodes:
            near = difflib.get_close_matches(name, list(nodes.keys() - values.keys()), n=1)
            if near or not values.keys() & nodes.keys():
                hint = f"Did you mean {near[0]!r}?" if near else f"It has {list(nodes)[:8]}."
                raise ValueError(f"The model has no site {name!r}. {hint}")
        elif nodes[name]["infer"].get(_GIVEN):
            shaped(name, value, nodes[name]["fn"].batch_shape + nodes[name]["fn"].event_shape)


def shaped(name: str, value: Tensor, shape: torch.Size) -> Tensor:
    """Only dimensions of size 1, such as ``Predictive`` adds, may differ from the site's."""
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"A sample of {name!r} has shape {tuple(value.shape)}, but the site has "
            f"{tuple(shape)}. Samples have the draws first, with any chains joined. Leave "
            "out a latent that has a value for each row of other data."
        )
    return value.reshape(shape)
