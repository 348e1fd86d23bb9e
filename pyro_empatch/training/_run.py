"""The training loop."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass

import torch
from torch import nn

from .._data import Arguments, Batch, Batches, Data, Shard, from_each_process
from .._fits import Fit
from .._foreign import norms
from .._model import LiftedModel, bind, placement_of
from .._network import module_mode
from ..prediction import evaluate
from ._backup import Backup
from ._checkpoint import Checkpoint, random_state, randomness_kept, set_random_state
from ._history import Epoch, History
from ._holdout import Holdout
from ._objectives import Objective
from ._options import Options
from ._parallel import Team
from ._statistics import measure_statistics, needs_own_statistics
from ._updates import Updater


@dataclass
class Run:
    fit: Fit
    options: Options
    epochs: int
    batches: Batches
    objective: Objective
    updater: Updater
    shard: Shard
    seed: int
    holdout: Holdout | None
    given: dict[str, object]
    """The model's and the guide's settings, and digests of the data, for a checkpoint."""

    def __post_init__(self) -> None:
        model, options = self.fit.model, self.options
        self.history, self.team = History(), Team(self.shard, self.updater.parameters[0].device)
        self._place, self._generator = placement_of(model), self.batches.generator
        self._checkpoint = None
        if options.checkpoint is not None:
            self._checkpoint = Checkpoint(options.checkpoint, self.fit, self._recipe())
        module = model if isinstance(model, nn.Module) else nn.Module()
        state = [*self.updater.parameters, *module.buffers()]
        self._good, self._best = Backup(state), Backup(state)
        self.team.start_alike(dict.fromkeys([*state, *module.parameters()]), self.seed)
        self._resume()
        self._wrapped = self.team.wrap(self.objective)
        self._call: Callable[..., Data] = self._wrapped
        if options.compile:  # Tensors come in two batch sizes, whatever was compiled before.
            dynamic = None if self.batches.args is None else False
            self._call = torch.compile(self._wrapped, dynamic=dynamic)

    def _recipe(self) -> dict[str, object]:
        kept = ["epochs", "patch_lr", "accumulate", "bootstrap", "anchor", "patience"]
        kept += ["clip_norm", "autocast", "scheduler_interval", "num_samples"]
        options, optimizer = self.options, self.updater.optimizer
        return {name: getattr(options, name) for name in kept} | {
            "lr": self.updater.lr,
            "rows": self.batches.num_rows,
            "batches": len(self.batches),
            "validation": options.validation is not None,
            "processes": self.shard.size,
            "optimizer": type(optimizer).__name__,
            "scheduler": type(self.updater.scheduler).__name__,
            "optimiser settings": {k: v for k, v in optimizer.defaults.items() if k != "fused"},
            "cosine schedule": self.updater.is_cosine,
            **self.given,
        }

    def train(self) -> History:
        from tqdm.auto import tqdm

        history, steps = self.history, len(self.batches)
        bar = tqdm(
            total=self.epochs * steps or None,
            initial=len(history) * steps,
            unit="batch",
            disable=not (self.options.progress and self.team.leads),
        )
        if self.holdout is not None:
            history.held_out = self.holdout.batches.num_rows or 0
            rows, may_stop = self.batches.num_rows or math.inf, self.options.patience is not None
            self.holdout.plan(self.epochs, rows, may_stop=may_stop, begun=len(history) > 0)
        try:
            self._good.keep()
            with torch.enable_grad(), module_mode(self.fit.model, training=True):
                while len(history) < self.epochs and not history.stopped_early:
                    self._epoch(len(history), bar.update)
                    self._end_epoch(len(history) - 1)
                    if not bar.disable:
                        shown = {"epoch": len(history), "nll": history.nll[-1]}
                        if history.validation:
                            shown["val_nll"] = history.validation[-1]["nll"]
                        bar.set_postfix(shown, refresh=False)
            self._require_finite_weights()
            if self.options.patience is not None:
                self._best.restore()
            self._measure_statistics()
            if self.holdout is not None:
                self.holdout.finish()
            if self._checkpoint is not None:  # So that loading it gives the fit that is returned.
                self._write(self._checkpoint)
        finally:
            bar.close()
            self.updater.clear()  # SVI would add the last gradients to its first.
            self._good.close()
            self._best.close()
        return history

    def _epoch(self, number: int, advance: Callable[[int], object]) -> None:
        total_loss = total_nll = seen = largest = lr = 0.0
        done = 0
        steps = len(self.batches)
        for group in _in_groups(self.batches.epoch(number, self.seed), self.options.accumulate):
            rows = sum(batch.even_size for batch in group)
            largest = max(largest, rows)
            loss, nll = self._gradients(group, rows)
            if done == 0:
                self._good.keep()  # These weights have just given a finite loss.
            progress = (number + (done / steps if steps else 0)) / self.epochs
            rate = self.updater.step(progress)
            lr = rate if done == 0 else lr
            total_loss, total_nll = total_loss + loss * rows, total_nll + nll * rows
            seen, done = seen + rows, done + len(group)
            if steps:
                self._steer(nll, progress, (number + done / steps) / self.epochs)
            advance(len(group))
        if not steps:
            self._steer(total_nll / seen, number / self.epochs, (number + 1) / self.epochs)
        if self.batches.num_rows is None and self.fit.lifted is not None:
            check_num_data(self.fit.lifted, round(seen), slack=round(largest))
        if not math.isfinite(penalty := self.objective.left_out()):
            self._give_up(f"The prior's part of the loss became non-finite ({penalty})")
        self.history.loss.append(total_loss / seen + penalty)
        self.history.nll.append(total_nll / seen)
        self.history.lr.append(lr)
        if self.holdout is not None and self.fit.components and self.fit.components.spread:
            self.history.spread.append(self.fit.components.spread.level)

    def _steer(self, nll: float, before: float, after: float) -> None:
        if self.holdout is not None and self.holdout.follow(nll, before, after):
            self._require_finite_weights()
            self._measure_statistics()
            self.holdout.steer(after)

    def _gradients(self, group: list[Batch], rows: float) -> tuple[float, float]:
        """Accumulate one step's gradients, and return its loss and data term."""
        self.updater.clear()
        loss_value = nll_value = 0.0
        for batch in group:
            if self.batches.args is None:
                self.objective.check(batch.args)
            with self.team.holding_gradients(self._wrapped, batch is not group[-1]):
                with self._precision():
                    loss, nll = self._call(self._placed(batch.args), batch.rows)
                share = batch.size / rows
                (loss if share == 1 else loss * share).backward()
                self.objective.after_backward(share)
            loss_value += share * loss.item()
            nll_value += share * nll.item()
        loss_value, nll_value = self.team.mean(loss_value, nll_value)
        if not math.isfinite(loss_value):
            self._give_up(f"The loss became non-finite ({loss_value})")
        return loss_value, nll_value

    def _placed(self, args: Arguments) -> Arguments:
        """Targets keep their precision, even if the network has less."""
        if self.fit.lifted is None:
            return self._place(args)
        return self._place(args[0]), self._place.precise(args[1])

    def _precision(self) -> AbstractContextManager[object]:
        if self.options.autocast is None:
            return nullcontext()
        return torch.autocast(self.updater.parameters[0].device.type, self.options.autocast)

    def _give_up(self, cause: str) -> None:
        self._good.restore()
        raise FloatingPointError(
            f"{cause} in epoch {len(self.history) + 1}, so training stopped. The model and guide "
            "are back in their last good state. Lower lr, set clip_norm, or standardise the data."
        )

    def _require_finite_weights(self) -> None:
        sizes = norms([parameter.detach() for parameter in self.updater.parameters])
        if not torch.stack([size.float().cpu() for size in sizes]).isfinite().all():
            self._give_up("The weights became NaN or infinite")

    def _end_epoch(self, number: int) -> None:
        history, options = self.history, self.options
        if self.fit.lifted is not None and self.shard.size > 1:
            self.team.agree(bind(self.fit.lifted).buffers().values())
        score = history.loss[-1]
        if options.validation is not None:
            self._require_finite_weights()
            self._measure_statistics()
            history.validation.append(self._validate())
            score = history.validation[-1]["nll"]
            if history.best_epoch is None or score < history.validation[history.best_epoch]["nll"]:
                history.best_epoch = number
                if options.patience is not None:
                    self._best.keep()
            elif number - history.best_epoch >= (options.patience or math.inf):
                history.stopped_early = True
        self.updater.end_epoch(score)
        if options.each_callback:
            stop = self._call_back(number)
            history.stopped_early |= any(from_each_process(stop, self.shard))
        last = history.stopped_early or len(history) == self.epochs
        if (
            self._checkpoint is not None
            and not last
            and len(history) % options.checkpoint_every == 0
        ):
            self._require_finite_weights()
            if options.validation is None:
                self._measure_statistics()
            self._write(self._checkpoint)

    def _call_back(self, number: int) -> bool:
        """True to stop. A callback takes no random numbers from the run, and leaves its mode."""
        model = self.fit.model
        epoch = Epoch(number, model, self.fit.guide, self.updater.optimizer, self.history)
        with randomness_kept(self._generator, self.seed + number + 1):
            answers = [callback(epoch) for callback in self.options.each_callback]
        if isinstance(model, nn.Module) and not getattr(model, "net", model).training:
            model.train()
        self.objective.refresh()
        return any(map(_is_true, answers))

    def _validate(self) -> dict[str, float]:
        shared = {k: getattr(self.options, k) for k in ("num_samples", "batch_size", "distributed")}
        with randomness_kept(self._generator, self.seed):
            return evaluate(self.fit.model, self.fit.guide, self.options.validation, **shared)

    def _measure_statistics(self) -> None:
        if self.fit.lifted is not None and needs_own_statistics(self.fit):
            with randomness_kept(self._generator):
                tables = measure_statistics(
                    self.fit.lifted, self.fit.guide, self.batches, self.seed
                )
            self.team.agree(tables.values())

    def _write(self, checkpoint: Checkpoint) -> None:
        generators = from_each_process(random_state(self._generator), self.shard)
        if self.team.leads:
            scheduler = self.updater.scheduler
            state = {
                "history": asdict(self.history),
                "seed": self.seed,
                "steering": self.holdout and [self.holdout.nll, self.holdout.excess],
                "optimizer": self.updater.optimizer.state_dict(),
                "scheduler": None if scheduler is None else scheduler.state_dict(),
                "best": self._best.contents(),
                "random": generators,
            }
            try:
                checkpoint.write(state)
            except OSError as error:  # The run is worth more than its checkpoint.
                warnings.warn(
                    f"{checkpoint.path} could not be written ({error}), and is left as it was. "
                    "Training goes on; save the fit when there is room.",
                    stacklevel=2,
                )
        self.team.wait()

    def _resume(self) -> None:
        state = None if self._checkpoint is None else self._checkpoint.resume()
        if state is not None:
            self.history, self.seed = History(**state["history"]), state["seed"]
            self.updater.load(state["optimizer"])
            if self.updater.scheduler is not None:
                self.updater.scheduler.load_state_dict(state["scheduler"])
            if self.holdout is not None:
                self.holdout.nll, self.holdout.excess = state["steering"]
            self._best.adopt(state["best"])
            set_random_state(state["random"][self.shard.rank], self._generator)


def check_num_data(model: LiftedModel, num_rows: int, slack: int = 0) -> None:
    """``slack`` allows for a stream that drops its last, short batch."""
    if not num_rows <= model.num_data <= num_rows + slack:
        raise ValueError(
            f"The model was lifted with num_data={model.num_data}, but the data have {num_rows} "
            f"rows, so the prior would get the wrong weight. Lift it with num_data={num_rows}, "
            f"or go on from this fit by setting model.num_data = {num_rows}. To weaken or "
            "strengthen the prior, use prior_scale."
        )


def _is_true(answer: Data) -> bool:
    """Python's, NumPy's or torch's, and not whatever else a callback happens to return."""
    boolean = str(getattr(answer, "dtype", "")).endswith("bool") and not answer.ndim
    return bool(answer) if boolean else answer is True


def _in_groups(batches: Iterator[Batch], size: int) -> Iterator[list[Batch]]:
    while group := list(itertools.islice(batches, size)):
        yield group
