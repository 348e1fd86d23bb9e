"""A whole call of ``fit``: any trial runs, the run itself, its callbacks and checkpoints."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

import torch
from torch import nn
from tqdm.auto import tqdm

from .._core.processes import from_each_process, random_state, randomness_kept, set_random_state
from .._core.tensors import Data
from .._program.calling import lifted_in
from ..network.layers import module_mode
from ..prediction.fit import Settings
from .checkpoint import Backup, Checkpoint
from .choice import Choice, pool_choices, summarise_fit
from .doubt.measuring import MOST_ROWS, measure_fit
from .holdout import Split
from .options import Epoch, History
from .run import Run, mean_spreads
from .steps import Stepper
from .units import Measured, Units

_FEWEST_ROWS, _DOUBT_SHARE = 512, 20
"""The doubt is measured on a twentieth of the rows that training went through, within limits."""


class Training:
    """One call of ``fit``. Making it loads any checkpoint, whose recipe includes ``given``."""

    def __init__(
        self, stepper: Stepper, split: Split, measured: list[Measured], given: Settings
    ) -> None:
        self.stepper, self.split, self._measured = stepper, split, measured
        self.fit, self.options = stepper.fit, stepper.options
        heads = self.fit.heads
        earlier = {site: float(head.temperature.mean()) for site, head in heads.items()}
        self.run = Run(stepper, split, [each.units for each in measured if each.units], earlier)
        self._choice: Choice | None = None
        self._origin = Backup(stepper.state)
        self._unused = copy.deepcopy(stepper.updater.state()) if split.folds else {}
        self._checkpoint = None
        if self.options.checkpoint is not None:
            recipe, probe = self._recipe() | given, partial(stepper.probe, split)
            self._checkpoint = Checkpoint(self.options.checkpoint, self.fit, recipe, probe)
            if (state := self._checkpoint.resume()) is not None:
                self._resume(state)

    def _recipe(self) -> Settings:
        kept = ["epochs", "patch_lr", "accumulate", "bootstrap", "anchor", "patience", "average"]
        kept += ["clip_norm", "autocast", "scheduler_interval", "num_samples"]
        options, updater = self.options, self.stepper.updater
        settings = updater.optimizer.defaults
        return {name: getattr(options, name) for name in kept} | {
            "lr": updater.lr,
            "rows": self.split.train.num_rows,
            "batches": len(self.split.train),
            "folds": len(self.split.folds),
            "validation": options.validation is not None,
            "processes": self.stepper.team.shard.size,
            "optimizer": type(updater.optimizer).__name__,
            "scheduler": type(updater.scheduler).__name__,
            "schedule": options.scheduler if isinstance(options.scheduler, str) else None,
            "optimiser settings": {k: v for k, v in settings.items() if k != "fused"},
        }

    def train(self) -> History:
        """Run the epochs that are left, and leave the fitted mean in the network."""
        run, history, options = self.run, self.run.history, self.options
        with self._in_progress() as bar:
            if run.is_over:
                return history
            with torch.enable_grad(), module_mode(self.fit.model, training=True):
                self._begin(bar.update)
                interrupted = False
                while not run.is_over:
                    run.epoch(bar.update)
                    if options.each_callback and self._call_back(len(history) - 1):
                        interrupted, history.stopped_early = not run.is_over, True
                    due = self._checkpoint and len(history) % options.checkpoint_every == 0
                    if due and not run.is_over:
                        run.measure_components()
                        self._write()
                    shown = {"epoch": len(history), "nll": history.nll[-1]}
                    if history.validation:
                        shown["val_nll"] = history.validation[-1]["nll"]
                    bar.set_postfix(shown, refresh=False)
                if interrupted and self.split.folds:  # The trials were longer, so overfit more.
                    self._choice = self._rehearse(len(history), bar.update)[0]
                self._finish()
            self.fit.write_mean()
            self._measure_doubt()
            self._write()  # So that loading it gives the fit that is returned.
        return history

    @contextmanager
    def _in_progress(self) -> Iterator[tqdm]:
        """Yield a progress bar, and leave the fit usable however the block ends."""
        history, epochs = self.run.history, self.options.epochs or 1
        steps, trials = len(self.split.train), sum(len(fold.train) for fold in self.split.folds)
        shown = self.options.progress and self.stepper.team.leads
        bar = tqdm(
            total=epochs * (steps + trials) or None,
            initial=len(history) * steps + epochs * trials * (self._choice is not None),
            unit="batch",
            disable=not shown,
        )
        self.fit.mark_fitted(fitted=False)
        try:
            yield bar
        finally:
            bar.close()
            self.stepper.updater.clear()  # SVI would add the last gradients to its first.
            self.fit.write_mean()
            self.fit.mark_fitted()
        if (lifted := lifted_in(self.fit.model)) is not None:
            lifted.net.eval()
        if shown and history.summary:
            print(history.summary, file=sys.stderr)

    def _begin(self, advance: Callable[[int], object]) -> None:
        """Reset the temperature, take up the targets' units, and make any trial runs."""
        if self.fit.lifted is not None:
            self.fit.lifted.forget_calibration()
        for measured in self._measured:
            measured.adopt()
        if self.split.folds and self._choice is None:
            self._origin.keep()
            self._choice, self.run.plan = self._rehearse(None, advance)

    def _finish(self) -> None:
        """Choose the final weights, spread and temperature, and record what was chosen."""
        history, held = self.run.history, self.split.held
        choice = self.run.finish(self._choice)
        self.run.calibrate(choice)
        history.held_out = 0 if held is None else held.num_rows or 0
        history.folds, history.averaged = len(self.split.folds), choice.averaged
        history.summary = summarise_fit(self.fit, self.split, history, choice)

    def _measure_doubt(self) -> None:
        """Measure it on a few of the rows. Without it, the run is still worth keeping."""
        fit, rows, held = self.fit, self.split.train, self.split.held
        wanted = self.options.doubt and (fit.is_mixture or held is not None)
        if not wanted or rows.is_one_shot or not fit.program().is_direct:
            return
        assert fit.lifted is not None
        count = len(self.run.history) * fit.lifted.num_data // _DOUBT_SHARE
        try:
            measure_fit(fit, rows, held, min(max(count, _FEWEST_ROWS), MOST_ROWS))
        except (RuntimeError, ValueError, LookupError, ArithmeticError, MemoryError) as error:
            warnings.warn(
                f"The fit is whole, but its doubt could not be measured ({error}), so its bands do "
                "not widen and it has no unfamiliarity. doubt=False silences this.",
                stacklevel=4,
            )

    def _rehearse(
        self, epochs: int | None, advance: Callable[[int], object]
    ) -> tuple[Choice, list[float]]:
        """Run each fold from the first weights, and return their choice and each epoch's spread."""
        stepper, choices, spreads = self.stepper, [], []
        now, updates = Backup(stepper.state), copy.deepcopy(stepper.updater.state())
        now.keep()
        try:
            for number, fold in enumerate(self.split.folds):
                self._origin.restore()
                stepper.updater.load(self._unused)
                trial = Run(stepper, fold, self.run.units, self.run.earlier)
                seed = (
                    stepper.seed + (number + 1) * stepper.team.shard.size + stepper.team.shard.rank
                )
                with randomness_kept(fold.train.generator, seed):
                    while not trial.is_over and len(trial.history) != epochs:
                        trial.epoch(advance)
                    choices.append(trial.finish())
                spreads.append(trial.history.spread)
        finally:
            now.restore()
            stepper.good.copies = []
            stepper.updater.load(updates)
        return pool_choices(self.fit, choices), mean_spreads(spreads)

    def _call_back(self, number: int) -> bool:
        """Call the callbacks, on random numbers of their own, and return whether to stop."""
        model, stepper = self.fit.model, self.stepper
        epoch = Epoch(number, model, self.fit.guide, stepper.updater.optimizer, self.run.history)
        with randomness_kept(self.split.train.generator, stepper.seed + number + 1):
            answers = [callback(epoch) for callback in self.options.each_callback]
        if isinstance(model, nn.Module) and not getattr(model, "net", model).training:
            model.train()
        stepper.objective.refresh()
        return any(from_each_process(any(map(_is_true, answers)), stepper.team.shard))

    def _write(self) -> None:
        if self._checkpoint is None:
            return
        team, run = self.stepper.team, self.run
        generators = from_each_process(random_state(self.split.train.generator), team.shard)
        probed = self._checkpoint.probe()
        if team.leads:
            state = run.state() | self.stepper.updater.state()
            state |= {
                "seed": self.stepper.seed,
                "random": generators,
                "earlier": run.earlier,
                "units": [[each.name, each.stretch, each.shift] for each in run.units],
                "trials": self._choice and [asdict(self._choice), run.plan],
                "origin": self._origin.copies,
            }
            try:
                self._checkpoint.write(state, probed)
            except OSError as error:  # The run is worth more than its checkpoint.
                warnings.warn(
                    f"{self._checkpoint.path} could not be written ({error}), and is left as it "
                    "was. Training goes on; save the fit when there is room.",
                    stacklevel=2,
                )
        team.wait()

    def _resume(self, state: Settings) -> None:
        stepper, run, like = self.stepper, self.run, self.stepper.state[0]
        stepper.seed = state["seed"]
        set_random_state(state["random"][stepper.team.shard.rank], self.split.train.generator)
        if "average" not in state:
            return self._resume_older(state)
        run.load(state)
        stepper.updater.load(state)
        self._origin.copies = state["origin"]
        self._measured, run.earlier = [], state["earlier"]
        run.units = [
            Units(self.fit, k, a.to(like.device), b.to(like.device)) for k, a, b in state["units"]
        ]
        if state["trials"] is not None:
            self._choice, run.plan = Choice(**state["trials"][0]), state["trials"][1]

    def _resume_older(self, state: Settings) -> None:
        """Go on from the weights and the history of a format before 3, with a fresh optimiser."""
        run, history = self.run, History(**state["history"])
        history.spread, history.sigma = [], []
        run.history = history
        if run.is_over:
            return
        if run.adapts:
            history.spread, history.sigma = (
                [0.0] * len(history),
                [self.fit.guide.sigma] * len(history),
            )
        history.best_epoch = None
        steps = math.ceil(len(self.split.train) / self.options.accumulate)
        self.stepper.updater.skip(len(history), steps)
        warnings.warn(
            f"{self.options.checkpoint} is from an earlier release. Its run goes on from epoch "
            f"{len(history) + 1} under the new recipe, with a fresh optimiser.",
            stacklevel=7,
        )


def _is_true(answer: Data) -> bool:
    """Whether a callback returned Python's, NumPy's or torch's True, and not just something."""
    boolean = str(getattr(answer, "dtype", "")).endswith("bool") and not answer.ndim
    return bool(answer) if boolean else answer is True
