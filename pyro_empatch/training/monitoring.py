"""What ``fit`` does between epochs: its history, validation, early stopping and callbacks."""

import math
from collections.abc import Iterator

from torch import nn

from .._core.processes import all_gather, randomness_kept
from .._core.tensors import Data
from ..prediction.predicting import evaluate
from .backup import Backup
from .options import Epoch, History
from .recipe import Recipe
from .steps import EpochLosses, Stepper


class Monitor:
    """One run's ``history``, and with ``patience`` its ``best`` weights and average."""

    def __init__(self, recipe: Recipe, stepper: Stepper) -> None:
        self._recipe, self._stepper, self._options = recipe, stepper, stepper.options
        self.history = History()
        self.best = Backup([*stepper.state, *(recipe.average.values if recipe.average else ())])

    def record(self, losses: EpochLosses) -> None:
        """Add an epoch to the history, with its validation scores, which may end the run."""
        history, noise = self.history, self._recipe.noise
        history.loss.append(losses.loss)
        history.nll.append(losses.nll)
        history.lr.append(losses.lr)
        history.spread, history.sigma = list(noise.spreads), list(noise.sigmas)
        watched = losses.loss if self._options.validation is None else self._validate()
        self._stepper.scheduler.end_epoch(watched)

    def _validate(self) -> float:
        history, options = self.history, self._options
        self._recipe.ending().measure_components()
        history.validation.append(scores := self._scores())
        number, best = len(history) - 1, history.best_epoch
        if best is None or scores["nll"] < history["val_nll"][best]:
            history.best_epoch = number
            if options.patience is not None:
                self.best.keep()
        elif number - best >= (options.patience or math.inf):
            history.stopped_early = True
        return scores["nll"]

    def _scores(self) -> dict[str, float]:
        recipe, options = self._recipe, self._options
        with randomness_kept(recipe.split.train.generator, recipe.seed):
            return evaluate(
                recipe.fit.model,
                recipe.fit.guide,
                options.validation,
                num_samples=options.num_samples,
                batch_size=options.batch_size,
                distributed=options.distributed,
            )

    def call_back(self) -> bool:
        """Call the callbacks, on random numbers of their own, and return whether to stop."""
        if not (callbacks := self._options.all_callbacks):
            return False
        recipe, number = self._recipe, len(self.history) - 1
        model = recipe.fit.model
        epoch = Epoch(number, model, recipe.fit.guide, self._stepper.optimizer, self.history)
        with randomness_kept(recipe.split.train.generator, recipe.seed + number + 1):
            answers = [callback(epoch) for callback in callbacks]
        if isinstance(model, nn.Module) and not getattr(model, "net", model).training:
            model.train()
        self._stepper.objective.refresh()
        return any(all_gather(any(map(_is_true, answers)), recipe.shard))

    def latest(self) -> dict[str, float]:
        """What the progress bar shows."""
        history = self.history
        shown = {"epoch": len(history), "nll": history.nll[-1]}
        return shown | ({"val_nll": history.validation[-1]["nll"]} if history.validation else {})

    def conclude(self) -> None:
        """Add to the history what the finished recipe held out and chose."""
        recipe, history, held = self._recipe, self.history, self._recipe.split.held
        history.held_out = 0 if held is None else held.num_rows or 0
        history.folds, history.averaged = len(recipe.split.folds), recipe.choose().averaged
        history.summary = recipe.summary

    def choose(self) -> None:
        """Have the recipe make its choices: with ``patience``, as if at the best epoch.

        If they then cost validation likelihood, the fit is that epoch's as it was.
        """
        recipe, best = self._recipe, self.history.best_epoch
        if self._options.patience is None or best is None:
            recipe.choose()
            return
        self.best.restore()
        if recipe.average is not None:
            recipe.average.steps = recipe.average.steps * (best + 1) // len(self.history)
        recipe.choose(best)
        if recipe.is_trial or isinstance(self._options.validation, Iterator):
            return
        if self._scores()["nll"] > self.history["val_nll"][best]:
            self.best.restore()
            recipe.choose_nothing(best)


def _is_true(answer: Data) -> bool:
    """Whether a callback returned Python's, NumPy's or torch's True, and not just something."""
    boolean = str(getattr(answer, "dtype", "")).endswith("bool") and not answer.ndim
    return bool(answer) if boolean else answer is True
