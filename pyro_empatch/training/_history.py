"""What ``fit`` reports."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from .._model import Model

if TYPE_CHECKING:
    import pandas


@dataclass
class History:
    """One entry an epoch, each per datum.

    ``nll`` is the data term alone. ``loss`` adds the penalty, which may be taken once, at the
    epoch's end; with a guide or model that needs the full ELBO, it includes that constant too.
    ``validation`` holds ``evaluate``'s results.
    Where held-out rows set them, ``spread`` and ``sigma`` are those that each epoch trained with.

    ``held_out`` counts the rows that were never trained on, and ``folds`` the trial runs that stood
    in for them. ``averaged`` is the average's share in the final weights, and ``summary`` says all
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
        import pandas

        return pandas.DataFrame(self._columns()).rename_axis("epoch")

    def _repr_html_(self) -> str:
        return self.to_frame().to_html(max_rows=30, float_format="{:.4g}".format)

    def _columns(self) -> dict[str, list[float]]:
        columns = {"loss": self.loss, "nll": self.nll, "lr": self.lr}
        if self.spread:
            columns |= {"spread": self.spread, "sigma": self.sigma}
        for name in self.validation[0] if self.validation else ():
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
