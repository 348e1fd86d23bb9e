"""``fit``'s steps: from batches to gradients, and from those to new weights."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .._core.batches import Arguments, Batch
from .._core.foreign import foreach_add, norms
from .._core.processes import all_gather, all_reduce_mean, broadcast, randomness_kept
from .._core.tensors import digest
from .._program.calling import placed
from ..network.layers import module_mode
from ..network.lifted import has_free_shape
from .backup import Backup
from .holdout import Split, check_num_data
from .objective import Objective
from .optimizers import UserScheduler, make_optimizer
from .options import Options
from .recipe import Recipe

Scalar = Tensor | float
"""A number, which stays a tensor while reading it would wait for an accelerator."""


class EpochLosses(NamedTuple):
    """An epoch's mean ``loss`` and ``nll``, and its first rate."""

    loss: float
    nll: float
    lr: float


class Stepper:
    """Takes ``fit``'s steps. ``state`` is all that they change."""

    def __init__(self, recipe: Recipe, objective: Objective, options: Options) -> None:
        self.fit, self.shard = fit, shard = recipe.fit, recipe.shard
        self.objective, self.options = objective, options
        self._parameters = list(objective.parameters())
        self.optimizer = make_optimizer(objective, fit, options)
        self.scheduler = UserScheduler(self.optimizer, options)
        self._centres: dict[Tensor, Tensor] | None = None
        owners = [owner for owner in (fit.model, fit.guide) if isinstance(owner, nn.Module)]
        buffers = (b for o in owners for name, b in o.named_buffers() if not has_free_shape(name))
        self.state = [*self._parameters, *buffers]
        self._sound = Backup(self.state)
        self._module: nn.Module = objective
        if shard.size > 1:  # All start from the first one's state, and then draw their own noise.
            frozen = fit.model.parameters() if isinstance(fit.model, nn.Module) else ()
            broadcast(dict.fromkeys([*self.state, *frozen]))
            torch.manual_seed(recipe.seed + 1 + shard.rank)
            # Networks may hold layers that they do not always run, such as auxiliary heads.
            warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
            self._module = DistributedDataParallel(objective, find_unused_parameters=True)
        self._loss: Callable[..., tuple[Tensor, Tensor]] = self._module
        if options.compile:  # Tensors come in few batch sizes, whatever was compiled before.
            dynamic = None if recipe.split.train.args is None else False
            self._loss = torch.compile(self._module, dynamic=dynamic)

    def epoch(
        self, recipe: Recipe, batches: Iterable[Batch], advance: Callable[[int], object]
    ) -> EpochLosses:
        """Take a step for each group of ``batches``. A non-finite loss undoes the epoch."""
        split, number = recipe.split, recipe.clock.epochs
        total_loss: Scalar = 0.0
        total_nll: Scalar = 0.0
        seen = largest = lr = 0.0
        if not number:
            self._sound.keep()
        for group in _in_groups(batches, self.options.accumulate):
            rows = sum(batch.even_size for batch in group)
            loss, nll = self._gradients(split, group, rows)
            if not seen or isinstance(loss, float):  # An accelerator is not waited for in a step.
                self._require_finite("The loss", float(loss), number)
            if not seen and (number or not self._sound.copies):
                self._sound.keep()  # These weights have just given a finite loss.
            self._update()
            lr = lr if seen else recipe.lr
            total_loss, total_nll = total_loss + rows * loss, total_nll + rows * nll
            seen, largest = seen + rows, max(largest, rows)
            advance(len(group))
        self._require_finite("The loss", float(total_loss), number)
        if split.train.num_rows is None and self.fit.lifted is not None and not split.carved:
            check_num_data(self.fit.lifted, round(seen), slack=round(largest))
        sizes = norms([parameter.detach() for parameter in self._parameters])
        largest_weight = torch.stack([size.to(sizes[0].device).float() for size in sizes]).max()
        self._require_finite("The weights", float(largest_weight), number)
        self._require_finite(
            "The prior's part of the loss", penalty := self.objective.left_out(), number
        )
        return EpochLosses(float(total_loss) / seen + penalty, float(total_nll) / seen, lr)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def probe(self, split: Split) -> tuple[str, list[float]]:
        """A name for the first batch and its device, and its loss and data term for one draw."""
        batches, probed = split.train, ("", list[float]())
        if batches.num_rows is not None or isinstance(getattr(batches, "loader", None), list):
            unchanged = module_mode(self.fit.model, training=False)
            with randomness_kept(batches.generator, 0), torch.no_grad(), unchanged:
                batch = next(batches.epoch())
                losses = self.objective(*self._inputs(split, batch))
            name = f"{digest(batch.args)} {losses[0].device.type} {torch.__version__}"
            probed = name, [float(loss) for loss in losses]
        return all_gather(probed, self.shard)[0]

    def _gradients(self, split: Split, group: list[Batch], rows: float) -> tuple[Scalar, Scalar]:
        """Accumulate one step's gradients. Its loss and data term are numbers if on the CPU."""
        self.clear()
        step_loss: Scalar = 0.0
        step_nll: Scalar = 0.0
        for batch in group:
            if split.train.args is None:
                self.objective.check(batch.args)
            share = batch.size / rows
            with self._gradients_held(batch is not group[-1]):
                with self._precision():
                    loss, nll = self._loss(*self._inputs(split, batch))
                self._backward(loss if share == 1 else loss * share)
            if loss.is_cpu and self.shard.size == 1:
                step_loss, step_nll = step_loss + share * loss.item(), step_nll + share * nll.item()
            else:
                step_loss, step_nll = step_loss + share * loss.detach(), step_nll + share * nll
        if self.shard.size == 1:
            return step_loss, step_nll
        both = torch.stack([torch.as_tensor(total).to(loss) for total in (step_loss, step_nll)])
        all_reduce_mean([both], self.shard)
        mean_loss, mean_nll = both.tolist() if both.is_cpu else both
        return mean_loss, mean_nll

    def _inputs(self, split: Split, batch: Batch) -> tuple[Arguments, Tensor | None]:
        """The batch on the network's device, and its rows' numbers in the whole data."""
        rows = batch.rows
        if self.options.bootstrap and (numbers := split.numbers) is not None:
            if rows is not None:
                split.numbers = numbers = numbers.to(rows.device)
            rows = numbers if rows is None else numbers[rows]
        return placed(self.fit.model, batch.args), rows

    def _precision(self) -> AbstractContextManager[object]:
        if self.options.autocast is None:
            return nullcontext()
        return torch.autocast(self._parameters[0].device.type, self.options.autocast)

    def _gradients_held(self, hold: bool) -> AbstractContextManager[object]:
        module = self._module
        return (
            module.no_sync()
            if hold and isinstance(module, DistributedDataParallel)
            else nullcontext()
        )

    def _backward(self, loss: Tensor) -> None:
        try:
            loss.backward()
        except RuntimeError as error:
            if self.shard.size == 1 or "ready only once" not in str(error):
                raise
            raise RuntimeError(
                "Reentrant activation checkpointing cannot train on several processes. Pass "
                "use_reentrant=False to torch's checkpoint."
            ) from error

    def _update(self) -> None:
        if self._centres is None:  # By now any checkpoint has been loaded.
            self._centres = self.objective.centres()
        if self._centres or not self.options.adam_applies_prior:
            self._add_prior_gradient(self._centres)
        if self.options.clip_norm is not None:
            nn.utils.clip_grad_norm_(self._parameters, self.options.clip_norm)
        self.scheduler.step_optimizer()

    @torch.no_grad()
    def _add_prior_gradient(self, centres: dict[Tensor, Tensor]) -> None:
        """Add decay · (w − centre), less the part that Adam's weight decay adds."""
        weights = [weight for weight in self.objective.decayed if weight.requires_grad]
        decay = self.objective.decay
        if weights and not self.options.adam_applies_prior:
            for weight in weights:
                if weight.grad is None:
                    weight.grad = torch.zeros_like(weight)
            foreach_add([w.grad for w in weights if w.grad is not None], weights, decay)
        if pairs := [(w.grad, centre) for w, centre in centres.items() if w.grad is not None]:
            foreach_add([grad for grad, _ in pairs], [centre for _, centre in pairs], -decay)

    def _require_finite(self, what: str, value: float, epoch: int) -> None:
        if not math.isfinite(value):
            self._sound.restore()
            raise FloatingPointError(
                f"{what} became non-finite ({value}) in epoch {epoch + 1}, so training stopped. "
                "The model and guide are back in their last good state. Lower lr, set clip_norm, "
                "or standardise the data."
            )


def _in_groups(batches: Iterable[Batch], size: int) -> Iterator[list[Batch]]:
    stream = iter(batches)
    while group := list(itertools.islice(stream, size)):
        yield group
