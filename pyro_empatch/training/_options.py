"""``fit``'s options as one frozen value, checked before anything is touched."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._data import Data, check_option, is_count
from .._storage import Location
from ._history import Epoch

Groups = list[dict[str, Any]]
OptimizerOption = Optimizer | Callable[[Groups], Optimizer] | None
SchedulerOption = (
    LRScheduler | Callable[[Optimizer], LRScheduler] | Literal["auto", "cosine"] | None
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
    progress: bool

    def __post_init__(self) -> None:
        counts = (
            "epochs",
            "batch_size",
            "num_samples",
            "patience",
            "accumulate",
            "checkpoint_every",
        )
        for name, value in vars(self).items():
            if name in counts and not (
                is_count(value) or (value is None and name not in counts[-2:])
            ):
                raise ValueError(f"{name} must be a whole number, at least 1, not {value!r}.")
            if isinstance(value, np.generic):
                object.__setattr__(self, name, value := value.item())
            if name in ("bootstrap", "anchor", "compile", "distributed") and value not in (
                True,
                False,
            ):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
            number = value is None or isinstance(value, Real | torch.Tensor)
            if name in ("lr", "patch_lr", "clip_norm") and not (
                number and 0 <= (value or 0) < math.inf
            ):
                raise ValueError(f"{name} must be finite and not negative, not {value!r}.")
        if self.average not in (None, True, False):
            raise TypeError(f"average must be True, False or None, not {self.average!r}.")
        if not all(map(callable, self.each_callback)):
            raise TypeError(f"callbacks must be functions of an Epoch, not {self.callbacks!r}.")
        check_option("scheduler_interval", self.scheduler_interval, Interval)
        if isinstance(self.scheduler, str) and self.scheduler not in ("auto", "cosine"):
            raise ValueError(
                f"scheduler must be 'auto', 'cosine', None or a scheduler, not {self.scheduler!r}."
            )
        if isinstance(self.holdout, str | Real) and not (
            self.holdout == "auto"
            if isinstance(self.holdout, str)
            else 0 <= float(self.holdout) < 1
        ):
            raise ValueError(
                f"holdout must be 'auto', a share of the rows, data or None, not {self.holdout!r}."
            )
        if self.patience is not None and self.validation is None:
            raise ValueError("patience needs validation data to watch.")
        if self.lr is not None and self.optimizer is not None:
            raise ValueError(
                "lr is for fit's own optimiser. Give the rate to your optimiser instead."
            )
        if self.autocast not in (None, torch.bfloat16):
            raise ValueError("autocast takes torch.bfloat16. float16 would need a gradient scaler.")

    @property
    def each_callback(self) -> Sequence[Callback]:
        return [self.callbacks] if callable(self.callbacks) else self.callbacks or ()

    @property
    def resamples(self) -> bool:
        return self.bootstrap or self.anchor
