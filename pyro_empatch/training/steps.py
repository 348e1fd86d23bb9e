"""One epoch's steps, on one process or several."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as distributed
from torch import Tensor, nn

from .._core.batches import Arguments, Batch, Batches, first_rows
from .._core.foreign import norms
from .._core.processes import Shard
from .._core.tensors import Data
from .._program.calling import placement_of
from ..network.layers import remeasure
from ..network.lifted import LiftedModel
from ..prediction.fit import Fit
from .average import NORM_BATCHES, Average, measure_statistics, needs_own_statistics, tracking_norms
from .checkpoint import Backup, randomness_kept
from .holdout import Split
from .objective import Objective
from .options import Options
from .updates import Updater

PROBE_ROWS = 256


class Trained(NamedTuple):
    """An epoch's mean ``loss`` and ``nll``, its first rate, its rows, and the first few of them."""

    loss: float
    nll: float
    lr: float
    rows: float
    probe: Batches


class Stepper:
    """Takes a run's steps. ``state`` is all that they change, and ``good`` its last sound copy."""

    def __init__(
        self,
        fit: Fit,
        options: Options,
        objective: Objective,
        shard: Shard,
        seed: int,
        varied: bool,
    ) -> None:
        self.fit, self.options, self.objective = fit, options, objective
        self.seed, self.updater = seed, Updater(objective, fit, options)
        self.team = team = Team(shard, self.updater.parameters[0].device)
        module = fit.model if isinstance(fit.model, nn.Module) else nn.Module()
        self.state = [*self.updater.parameters, *module.buffers()]
        self.good, self._place = Backup(self.state), placement_of(fit.model)
        self._frozen = [] if fit.lifted is None else fit.lifted.bind().frozen_norms()
        team.start_alike(dict.fromkeys([*self.state, *module.parameters()]), seed)
        self._wrapped = team.wrap(objective)
        self._call: Callable[..., Data] = self._wrapped
        if options.compile:  # Tensors come in few batch sizes, whatever was compiled before.
            self._call = torch.compile(self._wrapped, dynamic=None if varied else False)

    def epoch(
        self, split: Split, number: int, average: Average | None, advance: Callable[[int], object]
    ) -> Trained:
        batches, epochs, lifted = split.train, self.options.epochs or 1, self.fit.lifted
        total_loss = total_nll = seen = largest = lr = 0.0
        done, steps, first = 0, len(batches), list[Batch]()
        for layer in self._frozen:
            layer.eval()
        for group in _in_groups(batches.epoch(number, self.seed), self.options.accumulate):
            rows = sum(batch.even_size for batch in group)
            largest = max(largest, rows)
            loss, nll = self._gradients(split, group, rows, number)
            if done == 0:
                self.good.keep()  # These weights have just given a finite loss.
            if seen < PROBE_ROWS * self.team.shard.size:
                first += group
            # A stream has no length, but a lifted model knows its rows.
            part = done / steps if steps else min(seen / lifted.num_data, 0.999) if lifted else 0
            rate = self.updater.step((number + part) / epochs)
            if average is not None:
                average.step()
            lr = rate if done == 0 else lr
            total_loss, total_nll = total_loss + loss * rows, total_nll + nll * rows
            seen, done = seen + rows, done + len(group)
            advance(len(group))
        if batches.num_rows is None and lifted is not None and not split.carved:
            check_num_data(lifted, round(seen), slack=round(largest))
        sizes = norms([parameter.detach() for parameter in self.updater.parameters])
        if not torch.stack([size.float().cpu() for size in sizes]).isfinite().all():
            self._give_up("The weights became NaN or infinite", number)
        if not math.isfinite(penalty := self.objective.left_out()):
            self._give_up(f"The prior's part of the loss became non-finite ({penalty})", number)
        self._share_statistics()
        probe = first_rows(first, PROBE_ROWS)
        return Trained(total_loss / seen + penalty, total_nll / seen, lr, seen, probe)

    def measure_norms(self, split: Split, probe: Batches) -> None:
        """Measure the running statistics again, for the weights and the spread as they are now."""

        def run(batch: Batch) -> None:
            with self._precision():
                self.objective(*self._inputs(split, batch))

        batches = probe if split.train.is_one_shot else split.train
        with randomness_kept(batches.generator, self.seed + self.team.shard.rank):
            if layers := tracking_norms(self.fit.module):
                some = itertools.islice(batches.epoch(0, self.seed), NORM_BATCHES)
                remeasure(layers, ((batch.size, partial(run, batch)) for batch in some))
                self._share_statistics()

    def measure_components(self, split: Split, probe: Batches) -> None:
        """Give each component statistics of its own, if it trained under them."""
        lifted, batches = self.fit.lifted, probe if split.train.is_one_shot else split.train
        if lifted is not None and needs_own_statistics(self.fit):
            with randomness_kept(batches.generator):
                tables = measure_statistics(
                    lifted, self.fit.guide, batches, self.seed, self._frozen
                )
            self.team.agree(tables.values())

    def _share_statistics(self) -> None:
        if self.team.shard.size > 1 and self.fit.lifted is not None:
            self.team.agree(t for layer in tracking_norms(self.fit.module) for t in layer.buffers())

    def _gradients(
        self, split: Split, group: list[Batch], rows: float, number: int
    ) -> tuple[float, float]:
        """Accumulate one step's gradients, and return its loss and data term."""
        self.updater.clear()
        loss_value = nll_value = 0.0
        for batch in group:
            if split.train.args is None:
                self.objective.check(batch.args)
            with self.team.holding_gradients(self._wrapped, batch is not group[-1]):
                with self._precision():
                    loss, nll = self._call(*self._inputs(split, batch))
                share = batch.size / rows
                (loss if share == 1 else loss * share).backward()
            loss_value += share * loss.item()
            nll_value += share * nll.item()
        loss_value, nll_value = self.team.mean(loss_value, nll_value)
        if not math.isfinite(loss_value):
            self._give_up(f"The loss became non-finite ({loss_value})", number)
        return loss_value, nll_value

    def _inputs(self, split: Split, batch: Batch) -> tuple[Arguments, Data]:
        """The batch on the network's device, and its row numbers. Targets keep their precision."""
        args, rows = batch.args, batch.rows
        if self.options.bootstrap and split.numbers is not None:
            rows = split.numbers[rows]
        if self.fit.lifted is None:
            return self._place(args), rows
        return (self._place(args[0]), self._place.precise(args[1])), rows

    def _precision(self) -> AbstractContextManager[object]:
        if self.options.autocast is None:
            return nullcontext()
        return torch.autocast(self.updater.parameters[0].device.type, self.options.autocast)

    def _give_up(self, cause: str, number: int) -> None:
        self.good.restore()
        raise FloatingPointError(
            f"{cause} in epoch {number + 1}, so training stopped. The model and guide "
            "are back in their last good state. Lower lr, set clip_norm, or standardise the data."
        )


def check_num_data(model: LiftedModel, num_rows: int, slack: int = 0) -> None:
    """Raise unless ``num_data`` is the number of rows, less a stream's dropped ``slack``."""
    if not num_rows <= model.num_data <= num_rows + slack:
        raise ValueError(
            f"The model was lifted with num_data={model.num_data}, but the data have {num_rows} "
            f"rows, so the prior would get the wrong weight. Lift it with num_data={num_rows}, "
            f"or go on from this fit by setting model.num_data = {num_rows}. To weaken or "
            "strengthen the prior, use prior_scale."
        )


def _in_groups(batches: Iterator[Batch], size: int) -> Iterator[list[Batch]]:
    while group := list(itertools.islice(batches, size)):
        yield group


class Team:
    """Keeps the processes of one run in step. With one process, every method does nothing."""

    def __init__(self, shard: Shard, device: torch.device) -> None:
        self.shard, self._device = shard, device
        self.leads = shard.rank == 0
        self._alone = shard.size == 1

    def start_alike(self, tensors: Iterable[Tensor], seed: int) -> None:
        """Take the first process's state, then let each draw its own components."""
        if not self._alone:
            for tensor in tensors:
                shared = tensor.detach().contiguous()
                distributed.broadcast(shared, 0)
                tensor.detach().copy_(shared)
            torch.manual_seed(seed + 1 + self.shard.rank)

    def wrap(self, objective: nn.Module) -> nn.Module:
        if self._alone:
            return objective
        # Networks may hold layers that they do not always run, such as auxiliary heads.
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        return nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)

    def holding_gradients(self, wrapped: nn.Module, hold: bool) -> AbstractContextManager[object]:
        parallel = nn.parallel.DistributedDataParallel
        return wrapped.no_sync() if hold and isinstance(wrapped, parallel) else nullcontext()

    def mean(self, *values: float) -> Sequence[float]:
        if self._alone:
            return values
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        self.agree([tensor])
        return tensor.tolist()

    def agree(self, statistics: Iterable[Tensor]) -> None:
        """Average running statistics, so that they reflect every process's data and draws."""
        for tensor in () if self._alone else statistics:
            if tensor.is_floating_point():
                distributed.all_reduce(tensor)
                tensor /= self.shard.size

    def wait(self) -> None:
        if not self._alone:
            distributed.barrier()
