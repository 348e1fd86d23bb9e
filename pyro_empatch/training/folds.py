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
    """The ``origin`` of each trial: the run's first weights, and a fresh optimiser."""

    def __init__(self, recipe: Recipe, stepper: Stepper) -> None:
        self._recipe, self._stepper = recipe, stepper
        self.origin = Backup(stepper.state)
        self._unused = copy.deepcopy(stepper.scheduler.state()) if recipe.split.folds else {}

    def cross_validate(self, train: Callable[[Recipe], object]) -> Trials:
        """``train`` on each fold, and pool their choices. The run's own state stays as it is."""
        recipe, scheduler, shard = self._recipe, self._stepper.scheduler, self._recipe.shard
        if not self.origin.copies:
            self.origin.keep()
        weights, updates = Backup(self._stepper.state), copy.deepcopy(scheduler.state())
        weights.keep()
        choices, spreads = [], []
        try:
            for number, fold in enumerate(recipe.split.folds, 1):
                self.origin.restore()
                scheduler.load(self._unused)
                seed = recipe.seed + number * shard.size + shard.rank
                with randomness_kept(fold.train.generator, seed), recipe.trial(fold) as trial:
                    train(trial)
                choices.append(trial.choose())
                spreads.append(trial.noise.spreads)
        finally:
            weights.restore()
            scheduler.load(updates)
        epochs = itertools.zip_longest(*spreads)
        means = [fmean(spread for spread in epoch if spread is not None) for epoch in epochs]
        return Trials(pool_choices(recipe.fit, choices), means)
