"""A temperature on the observed sites of a hand-written model, such as a ``PyroModule`` network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch.distributions import (
    Bernoulli,
    Categorical,
    Laplace,
    Normal,
    StudentT,
)

from .._core.distributions import tempered
from .._core.targets import unwrap
from ..network.likelihood import Likelihood
from .traces import is_data, sample_nodes


class SiteTemperature(Likelihood):
    """Holds one site's temperature, as a lifted model's likelihood holds its own."""

    def __init__(self, tempers: Literal["logits", "scale"], temperature: float = 1.0) -> None:
        super().__init__()
        self.tempers = tempers
        self.temperature.fill_(temperature)


def temperable_sites(trace: Trace) -> dict[str, SiteTemperature]:
    """The observed sites whose distributions have logits, or a scale about their centre."""
    heads = {}
    for name, node in sample_nodes(trace).items():
        base = unwrap(node["fn"]) if is_data(node) else None
        if isinstance(base, Categorical | Bernoulli):
            heads[name] = SiteTemperature("logits")
        elif isinstance(base, Normal | StudentT | Laplace):
            heads[name] = SiteTemperature("scale")
    return heads


@dataclass(eq=False)
class Tempered(Messenger):
    """Gives the sites of these ``heads`` their temperatures."""

    heads: Mapping[str, Likelihood]

    def _pyro_sample(self, msg: Message) -> None:
        if (head := self.heads.get(msg["name"])) is not None:
            msg["fn"] = tempered(msg["fn"], float(head.temperature.mean()))
