"""Check all that ``fit`` could refuse, build the parts of its run, and keep them in a file."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial

from torch import Tensor

from .._core.batches import is_stream
from .._core.file import Settings
from .._core.processes import (
    Shard,
    all_gather,
    join_processes,
    random_state,
    randomness_kept,
    set_random_state,
    wait_for_processes,
)
from .._core.tensors import Data
from .._program.calling import placement_of
from ..prediction.batches import batches_for
from ..prediction.fit import Fit
from ..prediction.predicting import evaluate
from ..storage.migrations import recipe_state
from .backup import Backup
from .checkpoint import Checkpoint, loaded_first, settings_of
from .choice import Choice, Trials
from .folds import Folds
from .holdout import USUAL_BATCH_SIZE, Split, TrainingData, check_num_data, split_rows
from .identity import identity_of
from .monitoring import Monitor
from .objective import DirectObjective, ElboObjective, Objective
from .options import History, Options
from .policy import averages_weights, is_reducible, usual_schedule
from .recipe import Recipe
from .resampling import Resampling, resampling_for
from .steps import Stepper

_REPEATED = ["epochs", "patch_lr", "accumulate", "bootstrap", "anchor", "patience", "average"]
_REPEATED += ["clip_norm", "autocast", "scheduler_interval", "num_samples"]
"""The options that a resumed run has to repeat."""


@dataclass
class Parts:
    """The parts of one call of ``fit``."""

    recipe: Recipe
    stepper: Stepper
    monitor: Monitor
    folds: Folds
    checkpoint: Checkpoint | None = None

    def save_if_due(self) -> None:
        due = len(self.monitor.history) % self.stepper.options.checkpoint_every == 0
        if due and self.checkpoint is not None:
            self.recipe.ending().measure_components()
            self.save()

    def save(self) -> None:
        """Write any checkpoint. With ``patience`` its fit is the best epoch's, beside the last."""
        if self.checkpoint is None:
            return
        last, best = Backup(self.stepper.state), Backup(self.stepper.state)
        if self.monitor.best.copies and not self.recipe.is_finished:
            last.keep()
            best.copies = self.monitor.best.copies
        try:
            best.restore()
            self._write(self.checkpoint, last.copies)
        finally:
            last.restore()

    def _write(self, checkpoint: Checkpoint, last: list[Tensor]) -> None:
        """The run is worth more than its checkpoint, so a failure only warns."""
        recipe, probed = self.recipe, checkpoint.probe()
        state = self.stepper.scheduler.state() | {
            "recipe": recipe.state_dict(),
            "history": asdict(self.monitor.history),
            "best": self.monitor.best.copies,
            "last": last,
            "origin": self.folds.origin.copies,
            "folds": [[asdict(trial.choice), trial.spreads] for trial in self.folds.done],
            "random": all_gather(random_state(recipe.split.train.generator), recipe.shard),
        }
        try:
            if recipe.shard.rank == 0:
                checkpoint.write(state, probed)
        except OSError as error:
            warnings.warn(
                f"{checkpoint.path} could not be written ({error}), and is left as it was. "
                "Training goes on; save the fit when there is room.",
                stacklevel=3,
            )
        wait_for_processes(recipe.shard)

    def resume(self, state: Settings) -> None:
        recipe, self.monitor.history = self.recipe, History(**state["history"])
        set_random_state(state["random"][recipe.shard.rank], recipe.split.train.generator)
        if "recipe" in state or "average" in state:
            self.stepper.scheduler.load(state)
            self.monitor.best.copies, self.folds.origin.copies = state["best"], state["origin"]
        last = Backup(self.stepper.state)
        last.copies = state.get("last", [])
        last.restore()
        self.folds.done = [
            Trials(Choice(**made), spreads) for made, spreads in state.get("folds", [])
        ]
        recipe.load_state_dict(state.get("recipe") or self._older_recipe(state))

    def _older_recipe(self, state: Settings) -> Settings:
        """The recipe's state from a checkpoint that has none. The oldest lose Adam's too."""
        recipe, history, options = self.recipe, self.monitor.history, self.stepper.options
        steps = math.ceil(len(recipe.split.train) / options.accumulate)
        finished = history.stopped_early or len(history) == recipe.epochs
        migrated = recipe_state(state, recipe.state_dict(), len(history), steps, finished)
        if migrated["started"]:
            return migrated
        history.spread, history.sigma = [], []
        if not finished:
            if recipe.adapts:
                migrated["noise"]["spreads"] = [0.0] * len(history)
                migrated["noise"]["sigmas"] = [recipe.fit.guide.sigma] * len(history)
            history.best_epoch = None
            self.stepper.scheduler.skip(len(history), steps)
            warnings.warn(
                f"{options.checkpoint} is from an earlier release. Its run goes on from epoch "
                f"{len(history) + 1} under the new recipe, with a fresh optimiser.",
                stacklevel=6,
            )
        return migrated


def assemble(fit: Fit, data: Data, options: Options) -> Parts:
    """The parts of a run, from its checkpoint if it has one. A refusal leaves the fit as it was."""
    if options.epochs is None:
        raise TypeError("fit needs epochs=, unless the guide is a posterior.")
    if options.compile and not is_reducible(fit):
        raise ValueError("compile=True needs a lifted model with an EnsemblePatchGuide.")
    if options.epochs > 1 and any(isinstance(d, Iterator) for d in (data, options.validation)):
        raise ValueError(
            "An iterator is exhausted after one epoch. Pass a DataLoader or a list of batches."
        )
    if options.batch_size is None and fit.lifted is not None:
        options = replace(options, batch_size=USUAL_BATCH_SIZE)
    if options.average is None:
        options = replace(options, average=averages_weights(fit))
    if options.scheduler == "auto":
        options = replace(options, scheduler=usual_schedule(fit))
    shard = join_processes(options.distributed, placement_of(fit.model).device)
    built_with = settings_of(fit)
    with fit.columns.unless_refused(), loaded_first(options.checkpoint, fit) as saved:
        fit.columns.learn(() if is_stream(data) else data)
        trained_on_all = saved and not (saved["held-out data"] or saved.get("folds"))
        if trained_on_all and isinstance(options.holdout, str):
            options = replace(options, holdout=None)
        source = TrainingData(fit, data, options.batch_size, shard, options.bootstrap)
        split = split_rows(source, options.holdout)
        resampling = resampling_for(fit, options.bootstrap, options.anchor, shard)
        objective = _objective(fit, split, resampling)
        digests = _digests(fit, split, options, shard)
        parts = _parts(fit, split, objective, options)
        if options.checkpoint is not None:
            # A hand-written model's guide has only now been set up.
            settings = _settings(parts) | (built_with if fit.lifted else settings_of(fit)) | digests
            probe = partial(parts.stepper.probe, split)
            parts.checkpoint = Checkpoint(options.checkpoint, fit, settings, probe)
            if (state := parts.checkpoint.resume()) is not None:
                parts.resume(state)
    if resampling is not None:
        resampling.commit(resumed=parts.recipe.clock.epochs > 0 or bool(parts.folds.done))
    fit.record.rows = objective.provenance
    fit.record.params.take(objective.param_names)
    return parts


def _objective(fit: Fit, split: Split, resampling: Resampling | None) -> Objective:
    batches, first = split.train, split.train.first().args
    if fit.lifted is not None and batches.num_rows is not None and not split.carved:
        check_num_data(fit.lifted, batches.num_rows)
    objective: Objective
    if is_reducible(fit):
        objective = DirectObjective(fit, first, resampling, shuffled=batches.args is not None)
    else:
        objective = ElboObjective(fit, batches, first, resampling)
    if batches.args is not None:
        objective.check(batches.args)
    return objective


def _digests(fit: Fit, split: Split, options: Options, shard: Shard) -> Settings:
    """What tells this run's data from another's, once they have been checked."""
    digests: Settings = {"held-out data": split.name}
    if options.validation is not None:
        validation = batches_for(fit, options.validation, options.batch_size)
        digests["validation data"] = options.checkpoint and identity_of(validation)
        if not isinstance(options.validation, Iterator):  # One draw shows whatever is wrong there.
            with randomness_kept(split.train.generator), warnings.catch_warnings(action="ignore"):
                evaluate(
                    fit.model,
                    fit.guide,
                    options.validation,
                    num_samples=1,
                    batch_size=options.batch_size,
                    distributed=options.distributed,
                )
    if options.checkpoint is not None or shard.size > 1:
        digests["data"] = identity_of(split.train)
        if len(set(all_gather(digests["data"], shard))) > 1:
            raise ValueError(
                "The processes were given different data. Give each the whole data, in the same "
                "order: fit shares the rows out."
            )
    return digests


def _parts(fit: Fit, split: Split, objective: Objective, options: Options) -> Parts:
    recipe = Recipe(
        fit.model,
        fit.guide,
        split,
        epochs=options.epochs or 1,
        scheduler=options.schedule,
        average=options.average,
        doubt=options.doubt,
        distributed=options.distributed,
    )
    stepper = Stepper(recipe, objective, options)
    recipe.optimizer = stepper.optimizer
    return Parts(recipe, stepper, Monitor(recipe, stepper), Folds(recipe, stepper))


def _settings(parts: Parts) -> Settings:
    """What a resumed run has to repeat."""
    options, optimizer, split = parts.stepper.options, parts.stepper.optimizer, parts.recipe.split
    return {name: getattr(options, name) for name in _REPEATED} | {
        "lr": float(optimizer.param_groups[0]["lr"]),
        "rows": split.train.num_rows,
        "batches": len(split.train),
        "folds": len(split.folds),
        "validation": options.validation is not None,
        "processes": parts.recipe.shard.size,
        "optimizer": type(optimizer).__name__,
        "scheduler": type(parts.stepper.scheduler.scheduler).__name__,
        "schedule": options.schedule,
        "optimiser settings": {k: v for k, v in optimizer.defaults.items() if k != "fused"},
    }
