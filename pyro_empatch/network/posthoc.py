"""What a lifted model knows of a post-hoc approximation, which is measured on its final weights.

``laplace/`` has the one that exists. Models and predictions reach it only through this interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

from torch import Tensor
from torch.distributions import Distribution

from .._core.tensors import Nest, Placement
from .evaluation import Evaluation
from .fingerprint import NETWORK, Fingerprint
from .likelihood import Likelihood
from .runner import Runner


class Correction(Protocol):
    """What one pass over a batch adds to the predictions for it."""

    @property
    def output(self) -> Nest:
        """The network's output in that pass, as the likelihood takes it."""

    @property
    def unfamiliarity(self) -> Tensor | None:
        """Each row's out-of-distribution score, if that is known."""

    def widen(
        self, site: str, distribution: Distribution, num_draws: int, seed: int
    ) -> Iterator[tuple[float, Distribution]]:
        """What to use in place of a head's ``distribution``: one, or so many, with their shares."""


@dataclass(frozen=True)
class PostHoc(ABC):
    """Measured at the weights ``point``, and outdated once its ``fingerprint`` has changed.

    ``point`` holds only what differs from the network's own. If it ``is_posterior``, the model's
    sites are the weights that it is over, and its draws are the guide's. Otherwise it adds to a
    guide's own draws.
    """

    KEY: ClassVar[str] = "laplace"
    """The start of its entries in the model's ``state_dict``."""
    _kind: ClassVar[type["PostHoc"]]

    point: Mapping[str, Tensor]
    fingerprint: Fingerprint
    is_posterior: bool

    def __init_subclass__(cls) -> None:
        PostHoc._kind = cls

    @staticmethod
    def in_state(state: Mapping[str, Tensor]) -> "PostHoc | None":
        """The one that a model's ``state_dict`` holds, if any."""
        return PostHoc._kind.from_state(state) if PostHoc.KEY in state else None

    def at_point(self, point: Mapping[str, Tensor], fitted: Mapping[str, Tensor]) -> Self:
        """The same at the weights ``point``, for the fit that has these ``fitted`` tensors."""
        replaced = {NETWORK + name for name in point}
        return replace(self, point=point, fingerprint=Fingerprint.of(fitted, replaced))

    @classmethod
    @abstractmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """The one whose ``state`` this is."""

    @abstractmethod
    def state(self) -> dict[str, Tensor]:
        """Its entries in the model's ``state_dict``."""

    @abstractmethod
    def to(self, place: Placement) -> Self:
        """The same on that device, and in that type or single precision."""

    @property
    @abstractmethod
    def scores_rows(self) -> bool:
        """Whether it has an out-of-distribution score."""

    @abstractmethod
    def suits(self, kind: str | None) -> bool:
        """Whether it is for one of our guides of this ``kind``; or with None, for another guide."""

    @abstractmethod
    def widens(self, site: str) -> bool:
        """Whether it changes the distribution at ``site``."""

    @abstractmethod
    def for_widening(self) -> Self | None:
        """The same without its out-of-distribution score, or None if nothing else is left."""

    @abstractmethod
    def shrink_noise(self, likelihood: Likelihood) -> None:
        """Take from a private copy of the likelihood the variance that widening will add."""

    @abstractmethod
    def correct(self, evaluation: Evaluation, x: Nest, varying: Collection[str]) -> Correction:
        """Run the network on ``x`` at ``point``. Later passes change the ``varying`` sites."""

    @abstractmethod
    def run_network(self, runner: Runner, values: Mapping[str, Tensor], x: Nest) -> Nest:
        """The output at weights that were drawn from it, where it ``is_posterior``."""
