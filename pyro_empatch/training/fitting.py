"""``fit``: a plain loop round a ``Recipe``."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from inspect import signature

import torch
from tqdm.auto import tqdm

from .._core.file import Location
from .._core.tensors import Data
from .._program.arguments import Model
from .._program.calling import lifted_in
from ..guide.guide import EnsemblePatchGuide
from ..network.layers import has_own_sites, module_mode
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .assembly import Parts, assemble
from .finetuning import gains_from_held_out_rows, train_on_held_out_rows
from .monitoring import Monitor
from .options import (
    Callback,
    History,
    Interval,
    OptimizerOption,
    Options,
    SchedulerOption,
    check_recipe,
)
from .posterior import fit_posterior, set_up
from .recipe import Recipe
from .steps import Stepper


def fit(
    model: Model,
    guide: Model,
    data: Data = (),
    *,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    patch_lr: float | None = None,
    bootstrap: bool = False,
    anchor: bool = False,
    holdout: Data = "auto",
    average: bool | None = None,
    validation: Data = None,
    num_samples: int | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    optimizer: OptimizerOption = None,
    scheduler: SchedulerOption = "auto",
    scheduler_interval: Interval = "step",
    accumulate: int = 1,
    clip_norm: float | None = None,
    autocast: torch.dtype | None = None,
    compile: bool = False,
    checkpoint: Location | None = None,
    checkpoint_every: int = 1,
    doubt: bool = True,
    distributed: bool = True,
    progress: bool = True,
) -> History:
    """Train ``guide``, and the model's point estimates, on ``Trace_ELBO``'s loss per datum.

    Most calls need five arguments besides the pair::

        fit(model, guide, (x, y), epochs=50, lr=0.01, batch_size=128, holdout="auto")

    It returns a ``History``. A lifted network is left in evaluation mode, with the fitted mean in
    its own weights.

    :param data: a tuple of tensors, arrays or frames, a ``Dataset``, or a ``DataLoader``;
        nothing, for a model without arguments.
    :param epochs: required, but for a posterior, which is solved for until it has converged. Given
        alone, it limits the steps of each stage of ``EnsemblePatchGuide.posterior``. With other
        options of a training loop, or for the plain constructor's posterior, it trains by steps.
    :param lr: Adam's learning rate, 0.01 by default.
    :param batch_size: rows a process. By default 128 for a lifted model; a hand-written model
        gets the tuple whole. Its minibatches are scaled up, unless it does that itself.
    :param holdout: rows that are not trained on, but set the gains' σ, the final weights and the
        temperature: a share of ``data``, other data, or ``None``. By default 3√N of N rows, at
        most a tenth and at most 1,000. Below 500 rows, up to three trial runs each leave out a
        fifth, and the last run trains on all. A pretrained network ends with one pass over the
        rows that ``fit`` itself held out.

    The other options are for particular needs.

    :param patch_lr: the patch's learning rate, if it is to differ.
    :param bootstrap: give each component its own fixed random weights on the rows. The spread then
        estimates how the fit would vary over resampled rows, which must be independent.
    :param anchor: centre each component's prior on its own draw from the prior.
    :param average: weight averaging, as in SWA, which costs one more copy of the weights. By
        default it is on for a lifted network's mixture that has gains or draws per example.
    :param validation: data to ``evaluate`` after each epoch, with ``num_samples`` draws.
    :param patience: stop after so many epochs without a better validation NLL, and end at the
        best epoch. The average and the calibration are then kept only if they improve on it.
    :param callbacks: each is called with an ``Epoch``; returning ``True`` stops training.
    :param optimizer: a torch optimiser, or a function from parameter groups to one. The prior is
        already in the gradients, so give it no weight decay.
    :param scheduler: ``"fall"``, ``"cosine"``, ``None``, a torch scheduler, or a function from the
        optimiser to one, which steps every ``scheduler_interval``: ``"step"`` or ``"epoch"``. The
        fall is a constant rate that goes to zero over the last fifth. It is the default where
        ``average`` is on by default, and otherwise the cosine is.
    :param accumulate: the number of batches whose gradients make one step.
    :param clip_norm: the largest norm of the gradient of the loss per datum.
    :param autocast: ``torch.bfloat16`` for mixed precision.
    :param compile: pass the direct objective through ``torch.compile``.
    :param checkpoint: a file that is written every ``checkpoint_every`` epochs, and from which
        the run resumes if it exists.
    :param doubt: end with the Laplace pass of ``measure_doubt``, which widens a regression's bands
        away from the data and gives the out-of-distribution score ``Prediction.unfamiliarity``.
        That is for a lifted network's mixture, and for any other of its guides that has held-out
        rows.
    :param distributed: under ``torchrun``, train on all processes together.
    """
    values, pair = locals(), resolve(model, guide, to_change=True)
    options = Options(**{field.name: values[field.name] for field in fields(Options)})
    check_recipe(pair, options.schedule, average)
    samples_itself = pair.module is not None and has_own_sites(pair.module)
    if isinstance(guide, EnsemblePatchGuide) and (guide.state.is_automatic or samples_itself):
        set_up(pair, data, batch_size)
    if pair.posterior is not None and _is_solved_for(pair, options):
        return fit_posterior(pair, data, epochs, batch_size, distributed)
    parts = assemble(pair, data, options)
    history = parts.monitor.history
    if not parts.recipe.is_finished:
        with _progress_bar(parts) as bar, torch.enable_grad():
            try:
                with module_mode(pair.model, training=True):
                    _train(parts, bar)
            finally:
                parts.stepper.clear()  # SVI would add the last gradients to its first.
    if (lifted := lifted_in(pair.model)) is not None:
        lifted.net.eval()
    if progress and not parts.recipe.shard.rank and history.summary:
        print(history.summary, file=sys.stderr)
    return history


def _train(parts: Parts, bar: tqdm) -> None:
    """The run itself: any trials, the epochs, and the choices at their end."""
    recipe, stepper, monitor, folds = parts.recipe, parts.stepper, parts.monitor, parts.folds
    history, trial = monitor.history, partial(_train_trial, stepper, bar.update)
    with recipe:
        if recipe.split.folds and recipe.trials is None:
            recipe.trials = folds.cross_validate(partial(trial, recipe.epochs), parts.save)
        for epoch in recipe:
            losses = stepper.epoch(recipe, recipe.numbered_batches(), bar.update)
            recipe.end_epoch()
            monitor.record(losses)
            bar.set_postfix(monitor.latest(), refresh=False)
            is_last = history.stopped_early or epoch + 1 == recipe.epochs
            if monitor.call_back():
                history.stopped_early = True
                if recipe.split.folds and not is_last:  # The trials were longer, so overfit more.
                    recipe.trials = folds.cross_validate(partial(trial, epoch + 1))
            if is_last or history.stopped_early:
                break
            parts.save_if_due()
        monitor.choose()
        if ends_on_held_out := gains_from_held_out_rows(recipe, stepper, history.stopped_early):
            train_on_held_out_rows(recipe, stepper)
    monitor.conclude()
    if ends_on_held_out:
        history.summary += " Then trained once on the held-out rows."
    parts.save()  # So that loading it gives the fit that is returned.


def _train_trial(
    stepper: Stepper, advance: Callable[[int], object], epochs: int, recipe: Recipe
) -> None:
    """So many epochs on one fold, which no callback or checkpoint sees."""
    monitor = Monitor(recipe, stepper)
    for epoch in recipe:
        losses = stepper.epoch(recipe, recipe.numbered_batches(), advance)
        recipe.end_epoch()
        monitor.record(losses)
        if monitor.history.stopped_early or epoch + 1 == epochs:
            break
    monitor.choose()


def _is_solved_for(pair: Fit, options: Options) -> bool:
    """Whether a posterior guide is solved for on all the data, and not trained by steps."""
    defaults = signature(fit).parameters
    given = {
        name
        for name, value in (vars(options) | {"callbacks": tuple(options.all_callbacks)}).items()
        if type(value) is not type(defaults[name].default) or value != defaults[name].default
    }
    of_a_loop = given - {"epochs", "batch_size", "distributed", "progress", "doubt"}
    if options.epochs is None and of_a_loop:
        raise ValueError(
            f"Without epochs, a posterior is solved for on all the data, which takes no "
            f"{' or '.join(sorted(of_a_loop))}. Leave that out, or pass epochs to train by steps."
        )
    return options.epochs is None or not (of_a_loop or pair.guide.state.is_automatic)


def _progress_bar(parts: Parts) -> tqdm:
    recipe, split = parts.recipe, parts.recipe.split
    steps = recipe.epochs * len(split.train)
    trial_steps = recipe.epochs * sum(len(fold.train) for fold in split.folds)
    done = recipe.clock.epochs * len(split.train) + (trial_steps if recipe.trials else 0)
    shown = parts.stepper.options.progress and not recipe.shard.rank
    return tqdm(total=steps + trial_steps or None, initial=done, unit="batch", disable=not shown)
