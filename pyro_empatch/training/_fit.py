"""``fit``: check the options, assemble the parts of a run, and start it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from .._data.batches import Batches, LoaderBatches, TensorBatches, open_batches
from .._data.processes import from_each_process, join_processes, shared_seed
from .._data.tensors import is_count
from ..guide import GuideEnsemble
from ..network import LiftedModel
from ..network._calling import Model, placement_of, with_targets
from ..network._sharing import mark_fitted
from ..prediction import evaluate
from ..prediction._predict import held_out_batches
from ..storage._file import Location
from ._checkpoint import Checkpoint
from ._direct import DirectLoss, can_run_directly
from ._history import Epoch, History
from ._objectives import DirectObjective, ElboObjective, Objective
from ._parallel import Team
from ._resampling import Resampling
from ._run import Run, check_num_data
from ._updates import OptimizerOption, SchedulerOption, Updater

DEFAULT_LR = 1e-2
DEFAULT_BATCH_SIZE = 128


def fit(
    model: Model,
    guide: Any,
    data: Any,
    *,
    epochs: int,
    lr: float | None = None,
    batch_size: int | None = None,
    patch_lr: float | None = None,
    bootstrap: bool = False,
    anchor: bool = False,
    validation: Any = None,
    num_samples: int | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callable[[Epoch], Any]] = (),
    optimizer: OptimizerOption = None,
    scheduler: SchedulerOption = "auto",
    scheduler_interval: str = "step",
    accumulate: int = 1,
    clip_norm: float | None = None,
    autocast: torch.dtype | None = None,
    compile: bool = False,
    checkpoint: Location | None = None,
    checkpoint_every: int = 1,
    distributed: bool = True,
    progress: bool = True,
) -> History:
    """Train ``guide``, and the model's point estimates, on ``Trace_ELBO``'s loss per datum.

    A lifted model with an ``EnsemblePatchGuide`` gets the reduced objective, computed directly.

    :param data: a tuple of tensors, arrays or frames, a ``Dataset``, or a ``DataLoader``.
    :param lr: Adam's peak learning rate, 0.01 by default.
    :param batch_size: rows a process. By default 128 for a lifted model; a hand-written model
        gets the tuple whole. Its minibatches are scaled up, unless it does that itself.
    :param patch_lr: the whole patch's learning rate. By default lr, unless a lifted network's other
        weights train beside a mixture. Then gains drawn per example get at most 0.001, and any
        other patch gets from lr in a short run to 0.3·lr in a long one.
    :param bootstrap: give each component its own fixed random weights on the rows.
    :param anchor: centre each component's prior on its own draw from the prior.
    :param validation: data to ``evaluate`` after each epoch, with ``num_samples`` draws.
    :param patience: stop after so many epochs without a better validation NLL, and end with the
        best epoch's weights.
    :param callbacks: each is called with an ``Epoch``; returning ``True`` stops training.
    :param optimizer: a torch optimiser, or a function from parameter groups to one. The prior is
        already in the gradients, so give it no weight decay.
    :param scheduler: ``"cosine"`` (the default with fit's own optimiser), ``None``, a torch
        scheduler, or a function from the optimiser to one. It steps every ``scheduler_interval``:
        ``"step"`` or ``"epoch"``.
    :param accumulate: the number of batches whose gradients make one step.
    :param clip_norm: the largest norm of the gradient of the loss per datum.
    :param autocast: ``torch.bfloat16`` for mixed precision.
    :param compile: pass the direct objective through ``torch.compile``.
    :param checkpoint: a file that is written every ``checkpoint_every`` epochs, and from which
        the run resumes if it exists.
    :param distributed: under ``torchrun``, train on all processes together.
    """
    counts = {"epochs": epochs, "accumulate": accumulate, "checkpoint_every": checkpoint_every}
    _check_numbers(counts | {"patience": patience}, lr=lr, patch_lr=patch_lr, clip_norm=clip_norm)
    if isinstance(guide, GuideEnsemble):
        raise TypeError("An ensemble cannot be trained. Fit its members, then gather them.")
    if patience is not None and validation is None:
        raise ValueError("patience needs validation data to watch.")
    if lr is not None and optimizer is not None:
        raise ValueError("lr is for fit's own optimiser. Give the rate to your optimiser instead.")
    if autocast not in (None, torch.bfloat16):
        raise ValueError("autocast takes torch.bfloat16. float16 would need a gradient scaler.")
    if epochs > 1 and (isinstance(data, Iterator) or isinstance(validation, Iterator)):
        raise ValueError(
            "An iterator is exhausted after one epoch. Pass a DataLoader or a list of batches."
        )
    direct = can_run_directly(model, guide)
    if compile and not direct:
        raise ValueError("compile=True needs a lifted model with an EnsemblePatchGuide.")

    lifted = isinstance(model, LiftedModel)
    shard = join_processes(distributed, placement_of(model).device)
    if batch_size is None and lifted:
        batch_size = DEFAULT_BATCH_SIZE
    batches = open_batches(
        data,
        with_targets(model),
        batch_size,
        training=True,
        shard=shard,
        numbered=bootstrap,
        fewest_rows=2 if getattr(model, "_batch_norms", None) else 1,
    )
    if isinstance(model, LiftedModel) and batches.num_rows is not None:
        check_num_data(model, batches.num_rows)
    if shard.size > (batches.num_rows or shard.size):
        raise ValueError(f"{shard.size} processes cannot share {batches.num_rows} rows.")
    if validation is not None:
        held_out_batches(model, validation, batch_size)

    objective = _objective(model, guide, batches, direct, bootstrap=bootstrap, anchor=anchor)
    if bootstrap or anchor:
        guide._resampling_seed = from_each_process(guide._resampling_seed, shard)[0]
    lr = DEFAULT_LR if lr is None else lr
    updater = Updater(
        objective,
        guide,
        lr=lr,
        steps=epochs * math.ceil(len(batches) / accumulate),
        patch_lr=patch_lr,
        optimizer=optimizer,
        scheduler=scheduler,
        scheduler_interval=scheduler_interval,
        clip_norm=clip_norm,
        own_optima=(bootstrap or anchor) and not guide.per_example,
    )
    recipe = {
        "epochs": epochs,
        "lr": updater.lr,
        "patch_lr": patch_lr,
        "rows": batches.num_rows,
        "batches": len(batches),
        "accumulate": accumulate,
        "bootstrap": bootstrap,
        "anchor": anchor,
        "patience": patience,
        "validation": validation is not None,
        "processes": shard.size,
        "optimizer": type(updater.optimizer).__name__,
        "scheduler": type(updater.scheduler).__name__,
    }
    options: dict[str, Any] = {
        "num_samples": num_samples,
        "batch_size": batch_size,
        "distributed": distributed,
    }
    run = Run(
        model,
        guide,
        batches,
        objective,
        updater,
        Team(shard, updater.parameters[0].device),
        seed=shared_seed(shard),
        epochs=epochs,
        accumulate=accumulate,
        autocast=autocast,
        compile=compile,
        validate=None
        if validation is None
        else partial(evaluate, model, guide, validation, **options),
        patience=patience,
        callbacks=[callbacks] if callable(callbacks) else callbacks,
        checkpoint=None if checkpoint is None else Checkpoint(checkpoint, model, guide, recipe),
        checkpoint_every=checkpoint_every,
    )
    if isinstance(model, LiftedModel):
        model.likelihood.temperature.fill_(1)
    mark_fitted(model, guide)
    return run.train(progress)


def _objective(
    model: Any, guide: Any, batches: Batches, direct: bool, *, bootstrap: bool, anchor: bool
) -> Objective:
    if isinstance(batches, LoaderBatches) and isinstance(batches.loader, Iterator):
        head = list(itertools.islice(batches.loader, 1))
        rest, batches.loader = batches.loader, head
        first = next(batches.epoch()).args
        batches.loader = itertools.chain(head, rest)
    else:
        first = next(batches.epoch()).args
    objective: Objective
    if direct:
        objective = DirectObjective(
            DirectLoss(model, guide, bootstrap=bootstrap, anchor=anchor), first
        )
    else:
        objective = ElboObjective(
            model,
            guide,
            first,
            num_rows=batches.num_rows,
            batched=isinstance(batches, LoaderBatches) or batches.batch_size is not None,
            resampling=Resampling(guide, bootstrap=bootstrap, anchor=anchor)
            if bootstrap or anchor
            else None,
        )
    if isinstance(batches, TensorBatches):
        objective.check(batches.args)
    return objective


def _check_numbers(counts: dict[str, int | None], **positive: float | None) -> None:
    for name, count in counts.items():
        if count is not None and not is_count(count):
            raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}.")
    for name, value in positive.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {value!r}.")
