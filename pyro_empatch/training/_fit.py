"""``fit``: check the options, assemble the parts of a run, and start it."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from inspect import signature

import torch

from .._data import (
    Batches,
    Data,
    Shard,
    digest,
    from_each_process,
    is_stream,
    join_processes,
    open_batches,
    shared_seed,
)
from .._fits import Fit, Settings, batches_for, bequeath, mark_fitted, remember, resolve
from .._model import Model, params_of, placement_of, with_targets
from .._network import batch_norms
from .._storage import Location
from ..prediction import evaluate
from ._checkpoint import loaded_first, randomness_kept, settings_of
from ._direct import is_reducible
from ._history import History
from ._holdout import split
from ._identity import identity_of
from ._leaves import LeafObjective
from ._objectives import DirectObjective, ElboObjective, Objective
from ._options import Callback, Interval, OptimizerOption, Options, SchedulerOption
from ._posterior import fit_posterior
from ._resampling import Resampling, resampling_for
from ._run import Run, check_num_data
from ._updates import Updater

DEFAULT_BATCH_SIZE = 128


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
    distributed: bool = True,
    progress: bool = True,
) -> History:
    """Train ``guide``, and the model's point estimates, on ``Trace_ELBO``'s loss per datum.

    A lifted model with an ``EnsemblePatchGuide`` gets the reduced objective, computed directly,
    unless either has hooks or a ``forward`` of its own: then both are called, as by ``SVI``.

    :param data: a tuple of tensors, arrays or frames, a ``Dataset``, or a ``DataLoader``;
        nothing, for a model without arguments.
    :param epochs: required, but for a posterior guide, which stops when it has converged. There it
        limits the steps of each stage, and the options of a training loop do not apply.
    :param lr: Adam's peak learning rate, 0.01 by default.
    :param batch_size: rows a process. By default 128 for a lifted model; a hand-written model
        gets the tuple whole. Its minibatches are scaled up, unless it does that itself.
    :param patch_lr: the whole patch's learning rate. By default the sites that hold a lifted
        network's spread learn more slowly than lr, so as to keep it.
    :param bootstrap: give each component its own fixed random weights on the rows. The spread then
        estimates how the fit would vary over resampled rows, which must be independent.
    :param anchor: centre each component's prior on its own draw from the prior.
    :param holdout: rows that are not trained on, but set the temperature, and the spread unless
        the guide has an ``init_spread``: a share of ``data``, other data, or ``None``. By default
        3√N of N rows, between 50 and 1,000 and at most a tenth, if the spread is left to them.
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
    values, own = locals(), resolve(model, guide)
    options = Options(**{field.name: values[field.name] for field in fields(Options)})
    if own.posterior is not None:
        defaults = signature(fit).parameters
        given = [k for k, v in vars(options).items() if v is not defaults[k].default]
        with own.columns.unless_refused():
            return fit_posterior(own, own.posterior, data, options, given)
    if epochs is None:
        raise TypeError("fit needs epochs=, unless the guide is an EnsemblePatchGuide.posterior.")
    if batch_size is None and own.lifted is not None:
        options = replace(options, batch_size=DEFAULT_BATCH_SIZE)
    return _train(own, data, options, epochs)


def _train(fit: Fit, data: Data, options: Options, epochs: int) -> History:
    if fit.member_weights is not None:
        raise TypeError("An ensemble cannot be trained. Fit its members, then gather them.")
    if options.compile and not is_reducible(fit):
        raise ValueError("compile=True needs a lifted model with an EnsemblePatchGuide.")
    shard = join_processes(options.distributed, placement_of(fit.model).device)
    settings = settings_of(fit)
    with fit.columns.unless_refused(), loaded_first(options.checkpoint, fit):
        fit.columns.learn(() if is_stream(data) else data)
        run, resampling = _assemble(fit, data, options, epochs, shard, settings)

    # Nothing can be refused from here on.
    provenance = run.objective.provenance
    if resampling is not None:
        resampling.commit(resumed=len(run.history) > 0)
        provenance.targets = None if run.batches.args is None else digest(run.batches.args[1:2])
    remember(fit.guide, provenance)
    params_of(fit.guide).take(run.objective.param_names)
    if fit.lifted is not None:
        fit.lifted.likelihood.cool()
    mark_fitted(fit.model, fit.guide, fitted=False)
    try:
        return run.train()
    finally:
        mark_fitted(fit.model, fit.guide)
        if fit.lifted is not None and fit.components is not None:
            bequeath(fit.lifted, fit.components.learned())


def _assemble(
    fit: Fit, given: Data, options: Options, epochs: int, shard: Shard, settings: Settings
) -> tuple[Run, Resampling | None]:
    data, holdout = split(fit, given, options, shard)
    batches = _open(fit, data, options, shard)
    first = batches.first().args
    if fit.lifted is not None and batches.num_rows is not None and data is given:
        check_num_data(fit.lifted, batches.num_rows)
    resampling = resampling_for(fit, options.bootstrap, options.anchor, shard)
    objective: Objective
    if fit.lifted is not None and is_reducible(fit):
        pair, shuffled = (fit.lifted, fit.guide), batches.args is not None
        if shard.size == 1 and not options.compile and resampling is None:
            objective = LeafObjective(*pair, first, shuffled)
        else:
            objective = DirectObjective(*pair, first, resampling, shuffled)
    else:
        objective = ElboObjective(fit, batches, first, resampling)
        settings = settings if fit.lifted else settings_of(fit)  # Only now is the guide set up.
    if batches.args is not None:
        objective.check(batches.args)
    digests: Settings = {"held-out data": holdout and holdout.name}
    if options.validation is not None:
        validation = batches_for(fit, options.validation, options.batch_size)
        digests["validation data"] = options.checkpoint and identity_of(validation)
        if not isinstance(options.validation, Iterator):  # One draw shows whatever is wrong there.
            with randomness_kept(batches.generator), warnings.catch_warnings(action="ignore"):
                shared = {"batch_size": options.batch_size, "distributed": options.distributed}
                evaluate(fit.model, fit.guide, options.validation, num_samples=1, **shared)  # type: ignore[arg-type]
    if options.checkpoint is not None or shard.size > 1:
        digests["data"] = identity_of(batches)
        if len(set(from_each_process(digests["data"], shard))) > 1:
            raise ValueError(
                "The processes were given different data. Give each the whole data, in the same "
                "order: fit shares the rows out."
            )
    steps = epochs * math.ceil(len(batches) / options.accumulate)
    updater = Updater(objective, fit, options, steps, holdout is not None)
    parts = batches, objective, updater, shard, shared_seed(shard), holdout, settings | digests
    return Run(fit, options, epochs, *parts), resampling


def _open(fit: Fit, data: Data, options: Options, shard: Shard) -> Batches:
    if options.epochs != 1 and any(isinstance(d, Iterator) for d in (data, options.validation)):
        raise ValueError(
            "An iterator is exhausted after one epoch. Pass a DataLoader or a list of batches."
        )
    lifted = fit.lifted
    batches = open_batches(
        data,
        with_targets(fit.model, fit.columns, learn=True),
        options.batch_size,
        training=True,
        shard=shard,
        numbered=options.bootstrap,
        fewest_rows=2 if lifted and batch_norms(lifted.net) else 1,
    )
    if shard.size > (batches.num_rows or shard.size):
        raise ValueError(f"{shard.size} processes cannot share {batches.num_rows} rows.")
    return batches
