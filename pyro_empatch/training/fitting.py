"""``fit``: check the options, assemble the parts of a run, and start it."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from inspect import signature

import torch

from .._core.batches import is_stream
from .._core.processes import (
    Shard,
    from_each_process,
    join_processes,
    randomness_kept,
    seeded,
    shared_seed,
)
from .._core.tensors import Data, lengths_in
from .._family.whitening import WhitenedComponents
from .._program.calling import Model, placement_of
from .._program.record import Provenance
from ..guide.guide import EnsemblePatchGuide
from ..guide.posterior.solve import solve
from ..network.lifted import is_customised
from ..network.store import claim_entries
from ..prediction.batches import batches_for, whole_data
from ..prediction.fit import Fit, Settings
from ..prediction.kinds import resolve
from ..prediction.predicting import evaluate
from ..storage.file import Location
from .checkpoint import identity_of, loaded_first, settings_of
from .holdout import split_rows
from .objective import DirectObjective, ElboObjective, Objective, trace_once
from .options import Callback, History, Interval, OptimizerOption, Options, SchedulerOption
from .resampling import Resampling, resampling_for
from .steps import Stepper, check_num_data
from .training import Training
from .units import measure_units

_BATCH_SIZE = 128
_USED = ("epochs", "batch_size", "distributed", "progress")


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
    :param epochs: required, but for a posterior guide, which stops when it has converged. There it
        limits the steps of each stage, and the options of a training loop do not apply.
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
    :param distributed: under ``torchrun``, train on all processes together.
    """
    values, pair = locals(), resolve(model, guide, to_change=True)
    options = Options(**{field.name: values[field.name] for field in fields(Options)})
    if pair.posterior is not None:
        defaults = signature(fit).parameters
        given = [k for k, v in vars(options).items() if v is not defaults[k].default]
        with pair.columns.unless_refused():
            return fit_posterior(pair, pair.posterior, data, options, given)
    if epochs is None:
        raise TypeError("fit needs epochs=, unless the guide is an EnsemblePatchGuide.posterior.")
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


def fit_posterior(
    fit: Fit, components: WhitenedComponents, data: Data, options: Options, given: list[str]
) -> History:
    """Fit a posterior guide. ``given`` names the options that are not at their defaults."""
    if unused := [name for name in given if name not in _USED]:
        raise ValueError(
            f"A posterior guide is fitted on all the data until it converges, so it takes no "
            f"{' or '.join(unused)}. Leave that out, or refine the guide with SVI afterwards."
        )
    if is_customised(fit.guide, EnsemblePatchGuide):
        warnings.warn(
            "fit never calls a posterior guide, so its own forward and hooks act only under SVI.",
            stacklevel=3,
        )
    fit.columns.learn(data)
    batches = whole_data(fit, data, options.batch_size)
    num_rows = sum(max(lengths_in(args)[-1:], default=1) for args in batches)
    if fit.lifted is not None:
        check_num_data(fit.lifted, num_rows)
    seed = shared_seed(join_processes(options.distributed, placement_of(fit.model).device))
    fit.guide.state.set_up(fit.guide, placement_of(fit.model)(batches[0]), {})
    fit.guide.state.declare(fit.guide)
    if fit.module is None:
        fit.record.params.take(fit.guide.state.param_names)
    with fit.program().log_joint(components, batches) as joint:
        if fit.lifted is not None:  # Only now that the data have been accepted.
            fit.lifted.likelihood.reset_temperature()
        stages = solve(joint, components, seed, steps=options.epochs)
    if fit.module is not None:
        claim_entries(fit.module)
    fit.write_mean()
    if fit.lifted is not None:
        fit.lifted.net.eval()
    fit.mark_fitted()
    if fit.lifted is None:
        args, provenance = placement_of(fit.model)(batches[0]), Provenance()
        with torch.no_grad(), seeded(0):
            provenance.note_local_latents(trace_once(fit.model, fit.guide, args).model, args)
        fit.record.rows = provenance
    if not components.converged:
        cause = (
            "Leave epochs out"
            if options.epochs
            else "Check that the posterior is proper and smooth, or use NUTS"
        )
        warnings.warn(
            f"The posterior's fit has not converged, so do not trust it yet. {cause}.", stacklevel=3
        )
    return History(
        loss=[-stage.elbo / num_rows for stage in stages],
        nll=[-stage.data_term / num_rows for stage in stages],
        lr=[math.nan] * len(stages),
        converged=components.converged,
    )
