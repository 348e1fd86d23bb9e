"""Take a ``Recipe`` through a run that belongs to a trainer, by that trainer's count of steps."""

import math
from dataclasses import dataclass, field
from typing import TypedDict

from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, IterableDataset

from .._core.file import Settings
from .._core.tensors import Data
from ..training.direct_loss import DirectLoss
from ..training.rates import Schedule
from ..training.recipe import Recipe


class RecipeOptions(TypedDict, total=False):
    """The options that a callback passes on to its ``Recipe``."""

    scheduler: Schedule
    average: bool | None
    doubt: bool


@dataclass(frozen=True)
class Run:
    """A trainer's run, which has taken ``step`` of its ``total_steps``."""

    loss: DirectLoss
    optimizer: Optimizer
    step: int
    total_steps: int
    steps_per_epoch: int


@dataclass
class Follower:
    """Holds the ``recipe`` of the latest run, which began at the trainer's ``first_step``."""

    recipe: Recipe | None = None
    first_step: int = 0
    _steps: int = field(default=0, init=False)
    _is_open: bool = field(default=False, init=False)

    def begin(
        self, run: Run, data: Data, holdout: Data, options: RecipeOptions, saved: Settings | None
    ) -> None:
        """Start a recipe, or go on from the ``saved`` one. One that had finished is not resumed."""
        self.interrupt()
        if run.step >= run.total_steps and (saved is None or saved["recipe"]["finished"]):
            return
        if saved is not None and (saved["recipe"]["finished"] or not run.step):
            saved = None
        self.first_step = run.step if saved is None else saved["first step"]
        self._steps = run.total_steps - self.first_step
        self.recipe = Recipe(
            run.loss.model,
            run.loss.guide,
            data,
            epochs=math.ceil(self._steps / run.steps_per_epoch),
            holdout=holdout,
            total_steps=self._steps,
            optimizer=run.optimizer,
            **options,
        )
        if saved is not None:
            self.recipe.load_state_dict(saved["recipe"])
        self.recipe.__enter__()
        self._is_open = True

    def before_step(self) -> None:
        if self.recipe is not None and self._is_open:
            self.recipe.begin_epoch()

    def after_step(self, step: int) -> None:
        """End the epoch or the run if it is over, so that the trainer validates and saves that."""
        recipe, done = self.recipe, step - self.first_step
        if recipe is None or not self._is_open:
            return
        if done >= self._steps:
            self.finish()
        elif done * recipe.epochs >= (recipe.clock.epochs + 1) * self._steps:
            recipe.end_epoch()

    def finish(self) -> None:
        """Choose the weights, calibrate them and make the Laplace pass, unless that is done."""
        self._close(None)

    def finish_from(self, saved: Settings) -> None:
        """Finish as if the run had ended where it was ``saved``, whose weights have been loaded."""
        if self.recipe is not None:
            self.recipe.load_state_dict(saved["recipe"])
            with self.recipe:
                pass

    def interrupt(self) -> None:
        """Take the recipe's hooks away, and leave the weights as training left them."""
        self._close(InterruptedError)

    def _close(self, error: type[BaseException] | None) -> None:
        if self.recipe is not None and self._is_open:
            self._is_open = False
            self.recipe.__exit__(error)

    def state(self) -> Settings | None:
        if self.recipe is None:
            return None
        return {"recipe": self.recipe.state_dict(), "first step": self.first_step}


def loader_like(
    loader: DataLoader, dataset: Dataset, batch_size: int, *, shuffle: bool = False
) -> DataLoader:
    """A loader that collates as the trainer's does. Reading that one would disturb the run."""
    shuffle = shuffle and not isinstance(dataset, IterableDataset)
    return DataLoader(dataset, batch_size, shuffle, collate_fn=loader.collate_fn)
