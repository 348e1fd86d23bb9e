"""Cross-validation: trial runs that make the choices for a run on too few rows to spare any."""

import copy
import itertools
from collections.abc import Callable
from statistics import fmean

from .._core.processes import randomness_kept
from .backup import Backup
from .choice import Trials, pool_choices
from .recipe import Recipe
from .steps import Stepper


class Folds:
    """The ``origin`` of each trial, which is the run's first weights; and the trials ``done``."""

    def __init__(self, recipe: Recipe, stepper: Stepper) -> None:
        self._recipe, self._stepper = recipe, stepper
        self.origin, self.done = Backup(stepper.state), list[Trials]()
        self._unused = copy.deepcopy(stepper.scheduler.state()) if recipe.split.folds else {}

    def cross_validate(
        self, train: Callable[[Recipe], object], save: Callable[[], object] = lambda: None
    ) -> Trials:
        """``train`` on each fold that is left, ``save`` after it, and pool their choices."""
        if not self.origin.copies:
            self.origin.keep()
        while len(self.done) < len(self._recipe.split.folds):
            self.done.append(self._trial(len(self.done), train))
            save()
        done, self.done = self.done, []
        epochs = itertools.zip_longest(*(trial.spreads for trial in done))
        means = [fmean(spread for spread in epoch if spread is not None) for epoch in epochs]
        return Trials(pool_choices(self._recipe.fit, [trial.choice for trial in done]), means)

    def _trial(self, number: int, train: Callable[[Recipe], object]) -> Trials:
        """One fold's trial, with a fresh optimiser. The run's own state stays as it is."""
        recipe, scheduler, shard = self._recipe, self._stepper.scheduler, self._recipe.shard
        weights, updates = Backup(self._stepper.state), copy.deepcopy(scheduler.state())
        weights.keep()
        fold, seed = (
            recipe.split.folds[number],
            recipe.seed + (number + 1) * shard.size + shard.rank,
        )
        try:
            self.origin.restore()
            scheduler.load(self._unused)
            with randomness_kept(fold.train.generator, seed), recipe.trial(fold) as trial:
                train(trial)
            return Trials(trial.choose(), trial.noise.spreads)
        finally:
            weights.restore()
            scheduler.load(updates)
