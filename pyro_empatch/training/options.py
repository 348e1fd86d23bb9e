"""What ``fit`` takes and what it reports."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._core.file import Location
from .._core.tensors import Data, check_option, is_count
from .._program.arguments import Model
from ..prediction.fit import Fit
from .rates import Schedule

if TYPE_CHECKING:
    import pandas


@dataclass
class History:
    """One entry an epoch, each per datum.

    ``nll`` is the data term alone. ``loss`` adds the penalty, which may be taken once, at the
    epoch's end; with a guide or model that needs the full ELBO, it includes that constant too.
    ``validation`` holds ``evaluate``'s results.
    Where held-out rows set them, ``spread`` and ``sigma`` are those that each epoch trained with.

    ``held_out`` counts the rows that made the choices, and ``folds`` the trial runs that stood in
    for them. ``averaged`` is the average's share in the final weights, and ``summary`` says all
    this in one line.

    A posterior guide has one entry for its start and one for each stage of its fit, no ``lr``, and
    says whether it ``converged``.
    """

    loss: list[float] = field(default_factory=list)
    nll: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    validation: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int | None = None
    stopped_early: bool = False
    converged: bool | None = None
    held_out: int = 0
    spread: list[float] = field(default_factory=list)
    sigma: list[float] = field(default_factory=list)
    folds: int = 0
    averaged: float = 0.0
    summary: str = ""

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, column: str) -> list[float]:
        """``"loss"``, ``"nll"``, ``"lr"``, or a validation metric such as ``"val_nll"``."""
        return self._columns()[column]

    def __contains__(self, column: str) -> bool:
        return column in self._columns()

    def to_frame(self) -> "pandas.DataFrame":
        """The history as a pandas frame, with a row for each epoch."""
        import pandas

        return pandas.DataFrame(self._columns()).rename_axis("epoch")

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=30, float_format="{:.4g}".format)

    def _columns(self) -> dict[str, list[float]]:
        columns = {"loss": self.loss, "nll": self.nll, "lr": self.lr}
        if self.spread:
            columns |= {"spread": self.spread, "sigma": self.sigma}
        metrics = self.validation[0] if self.validation else {}
        for name in metrics:
            columns[f"val_{name}"] = [scores[name] for scores in self.validation]
        return columns


@dataclass(frozen=True)
class Epoch:
    """What a callback is given after each epoch. ``number`` counts from 0."""

    number: int
    model: Model
    guide: Model
    optimizer: torch.optim.Optimizer
    history: History


_SWITCHES = ("bootstrap", "anchor", "compile", "distributed", "doubt")
Groups = list[dict[str, Any]]
OptimizerOption = Optimizer | Callable[[Groups], Optimizer] | None
SchedulerOption = (
    LRScheduler | Callable[[Optimizer], LRScheduler] | Literal["auto", "fall", "cosine"] | None
)
Interval = Literal["step", "epoch"]
Callback = Callable[[Epoch], object]


@dataclass(frozen=True)
class Options:
    epochs: int | None
    lr: float | None
    batch_size: int | None
    patch_lr: float | None
    bootstrap: bool
    anchor: bool
    holdout: Data
    average: bool | None
    validation: Data
    num_samples: int | None
    patience: int | None
    callbacks: Sequence[Callback] | Callback
    optimizer: OptimizerOption
    scheduler: SchedulerOption
    scheduler_interval: Interval
    accumulate: int
    clip_norm: float | None
    autocast: torch.dtype | None
    compile: bool
    checkpoint: Location | None
    checkpoint_every: int
    distributed: bool
    doubt: bool
    progress: bool

    def __post_init__(self) -> None:
        required = {"accumulate": self.accumulate, "checkpoint_every": self.checkpoint_every}
        optional = ("epochs", "batch_size", "num_samples", "patience")
        check_counts(required, {name: getattr(self, name) for name in optional})
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value := value.item())
            if name in _SWITCHES and value not in (True, False):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
            number = value is None or isinstance(value, Real | torch.Tensor)
            if name in ("lr", "patch_lr", "clip_norm") and not (
                number and 0 <= (value or 0) < math.inf
            ):
                raise ValueError(f"{name} must be finite and not negative, not {value!r}.")
        if not all(map(callable, self.all_callbacks)):
            raise TypeError(f"callbacks must be functions of an Epoch, not {self.callbacks!r}.")
        check_option("scheduler_interval", self.scheduler_interval, Interval)
        check_holdout(self.holdout)
        if self.patience is not None and self.validation is None:
            raise ValueError("patience needs validation data to watch.")
        if self.lr is not None and self.optimizer is not None:
            raise ValueError(
                "lr is for fit's own optimiser. Give the rate to your optimiser instead."
            )
        if self.autocast not in (None, torch.bfloat16):
            raise ValueError("autocast takes torch.bfloat16. float16 would need a gradient scaler.")

    @property
    def all_callbacks(self) -> Sequence[Callback]:
        return [self.callbacks] if callable(self.callbacks) else self.callbacks or ()

    @property
    def schedule(self) -> Schedule:
        """The recipe's own schedule, which a scheduler of the user's replaces."""
        return self.scheduler if isinstance(self.scheduler, str) else None

    @property
    def resamples(self) -> bool:
        return self.bootstrap or self.anchor

    @property
    def adam_applies_prior(self) -> bool:
        """Adam's own weight decay is the prior's gradient, at no cost; but it follows clipping."""
        return self.optimizer is None and self.clip_norm is None


def check_counts(required: Mapping[str, object], optional: Mapping[str, object]) -> None:
    given = {name: value for name, value in optional.items() if value is not None}
    for name, value in {**required, **given}.items():
        if not is_count(value):
            raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}.")


def check_holdout(holdout: Data) -> None:
    wrong_word = isinstance(holdout, str) and holdout != "auto"
    if wrong_word or (isinstance(holdout, Real) and not 0 <= float(holdout) < 1):
        raise ValueError(
            f"holdout must be 'auto', a share of the rows, data or None, not {holdout!r}."
        )


def check_recipe(fit: Fit, schedule: object, average: bool | None) -> None:
    """Raise unless this fit can be trained by steps, with that schedule and average."""
    if fit.components is not None:
        fit.components.check_trainable()
    if fit.member_weights is not None:
        raise TypeError("An ensemble cannot be trained. Fit its members, then gather them.")
    if schedule not in ("auto", "fall", "cosine", None):
        raise ValueError(
            f"scheduler must be 'auto', 'fall', 'cosine', None or a scheduler, not {schedule!r}. "
            "A Recipe finds a scheduler of your own by itself."
        )
    if average not in (None, True, False):
        raise TypeError(f"average must be True, False or None, not {average!r}.")
    if average and fit.module is None:
        raise TypeError("average=True needs a model that is lifted or is an nn.Module.")
