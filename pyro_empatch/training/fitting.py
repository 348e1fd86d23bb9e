"""``fit``: check the options, assemble the parts of a run, and start it."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from inspect import signature

import torch

from .._core.batches import is_stream
from .._core.processes import Shard, from_each_process, join_processes, randomness_kept, shared_seed
from .._core.tensors import Data
from .._program.calling import Model, placement_of
from ..guide.guide import EnsemblePatchGuide
from ..prediction.batches import batches_for
from ..prediction.fit import Fit, Settings
from ..prediction.kinds import resolve
from ..prediction.predicting import evaluate
from ..storage.file import Location
from .checkpoint import identity_of, loaded_first, settings_of
from .holdout import split_rows
from .objective import DirectObjective, ElboObjective, Objective
from .options import Callback, History, Interval, OptimizerOption, Options, SchedulerOption
from .posterior import fit_posterior, set_up
from .resampling import Resampling, resampling_for
from .steps import Stepper, check_num_data
from .training import Training
from .units import measure_units

_BATCH_SIZE = 128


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
        fifth, and the last run trains on all.

    The other options are for particular needs.

    :param patch_lr: the patch's learning rate, if it is to differ.
    :param bootstrap: give each component its own fixed random weights on the rows. The spread then
        estimates how the fit would vary over resampled rows, which must be independent.
    :param anchor: centre each component's prior on its own draw from the prior.
    :param average: keep a running average of the weights, which costs one more copy of them. By
        default it is on for a lifted network's mixture that has gains or draws per example.
    :param validation: data to ``evaluate`` after each epoch, with ``num_samples`` draws.
    :param patience: stop after so many epochs without a better validation NLL, and end as if at the
        best epoch.
    :param callbacks: each is called with an ``Epoch``; returning ``True`` stops training.
    :param optimizer: a torch optimiser, or a function from parameter groups to one. The prior is
        already in the gradients, so give it no weight decay.
    :param scheduler: ``"cosine"``, ``None``, a torch scheduler, or a function from the optimiser
        to one, which steps every ``scheduler_interval``: ``"step"`` or ``"epoch"``. The default is
        a constant rate that falls to zero over the last fifth where ``average`` is on by default,
        and otherwise the cosine.
    :param accumulate: the number of batches whose gradients make one step.
    :param clip_norm: the largest norm of the gradient of the loss per datum.
    :param autocast: ``torch.bfloat16`` for mixed precision.
    :param compile: pass the direct objective through ``torch.compile``.
    :param checkpoint: a file that is written every ``checkpoint_every`` epochs, and from which
        the run resumes if it exists.
    :param doubt: end with ``measure_doubt``, which widens a regression's bands away from the data
        and gives ``Prediction.unfamiliarity``. That is for a lifted network's mixture, and for any
        other of its guides that has held-out rows.
    :param distributed: under ``torchrun``, train on all processes together.
    """
    values, pair = locals(), resolve(model, guide, to_change=True)
    options = Options(**{field.name: values[field.name] for field in fields(Options)})
    if pair.is_retrofit:
        raise TypeError(
            "A guide from retrofit is fitted already. To train the network further, lift it and "
            "fit a new guide; or train it yourself, and call retrofit again."
        )
    if isinstance(guide, EnsemblePatchGuide) and guide.state.is_automatic:
        set_up(pair, data, batch_size)
    if pair.posterior is not None:
        defaults = signature(fit).parameters
        given = {k for k, v in vars(options).items() if v is not defaults[k].default}
        looped = given - {"epochs", "batch_size", "distributed", "progress", "doubt"}
        if epochs is None and looped:
            raise ValueError(
                f"Without epochs, a posterior is solved for on all the data, which takes no "
                f"{' or '.join(sorted(looped))}. Leave that out, or pass epochs to train it by "
                f"steps."
            )
        if epochs is None or not (looped or pair.guide.state.is_automatic):
            return fit_posterior(pair, data, epochs, batch_size, distributed)
    if epochs is None:
        raise TypeError("fit needs epochs=, unless the guide is a posterior.")
    if batch_size is None and pair.lifted is not None:
        options = replace(options, batch_size=_BATCH_SIZE)
    if average is None:
        options = replace(options, average=pair.gains_from_averaging)
    if scheduler == "auto" and not pair.gains_from_averaging:
        options = replace(options, scheduler="cosine")
    return _prepare(pair, data, options).train()


def _prepare(fit: Fit, data: Data, options: Options) -> Training:
    """Check everything that could be refused, and only then change the fit."""
    if fit.member_weights is not None:
        raise TypeError("An ensemble cannot be trained. Fit its members, then gather them.")
    if options.compile and not fit.is_reducible:
        raise ValueError("compile=True needs a lifted model with an EnsemblePatchGuide.")
    if options.average and fit.module is None:
        raise TypeError("average=True needs a model that is lifted or is an nn.Module.")
    shard = join_processes(options.distributed, placement_of(fit.model).device)
    settings = settings_of(fit)
    with fit.columns.unless_refused(), loaded_first(options.checkpoint, fit) as saved:
        fit.columns.learn(() if is_stream(data) else data)
        if (
            saved
            and isinstance(options.holdout, str)
            and not (saved["held-out data"] or saved.get("folds"))
        ):
            options = replace(options, holdout=None)  # That run has trained on every row.
        training, resampling = _assemble(fit, data, options, shard, settings)

    objective, resumed = training.stepper.objective, len(training.run.history) > 0
    if resampling is not None:
        resampling.commit(resumed=resumed)
    fit.record.rows = objective.provenance
    fit.record.params.take(objective.param_names)
    return training


def _assemble(
    fit: Fit, data: Data, options: Options, shard: Shard, settings: Settings
) -> tuple[Training, Resampling | None]:
    rows = split_rows(fit, data, options, shard)
    batches = rows.train
    first = batches.first().args
    if fit.lifted is not None and batches.num_rows is not None and not rows.carved:
        check_num_data(fit.lifted, batches.num_rows)
    resampling = resampling_for(fit, options.bootstrap, options.anchor, shard)
    objective: Objective
    if fit.lifted is not None and fit.is_reducible:
        shuffled = batches.args is not None
        objective = DirectObjective(fit.lifted, fit.guide, first, resampling, shuffled)
    else:
        objective = ElboObjective(fit, batches, first, resampling)
        settings = settings if fit.lifted else settings_of(fit)  # Only now is the guide set up.
    if batches.args is not None:
        objective.check(batches.args)
    digests: Settings = {"held-out data": rows.name}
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
    stepper = Stepper(fit, options, objective, shard, shared_seed(shard), batches.args is None)
    measured = measure_units(fit, batches, shard)
    return Training(stepper, rows, measured, settings | digests), resampling
