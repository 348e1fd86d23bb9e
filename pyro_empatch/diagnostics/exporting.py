"""``to_arviz``."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import shared_seed
from .._core.tensors import Data, Keywords, check_finite, lengths_in
from .._program.arguments import Model, as_the_model_takes, signature_of, with_missing_arguments
from .._program.calling import split_batch, with_targets, without_targets
from ..network.lifted import LiftedModel
from ..network.selection import Sites
from ..prediction.draws import Draws
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..prediction.reopening import note_on
from ..prediction.request import check_num_samples
from .gathering import FEWEST_DISTINCT, Arrays, Export
from .groups import Exported, assemble, safe_name, to_numpy
from .outcome import with_gaps
from .priors import latents_of
from .verdict import resampled

LEAST_VARIATION = 0.25
_USUAL_SCALARS = 2**27


@torch.no_grad()
def to_arviz(
    model: Model,
    guide: Source | None,
    *args: Data,
    num_samples: int | None = None,
    sites: Sites | None = None,
    prior: bool = False,
    predictions: Data = None,
    log_likelihood: bool = True,
    log_prior: bool = True,
    constant_data: bool = True,
    resample: bool = False,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, ArrayLike] | None = None,
    batch_size: int = 256,
    **kwargs: Data,
) -> Exported:
    """Equally weighted draws as the installed ArviZ's native object.

    ``args`` and ``kwargs`` go to the model. An ``MCMC`` keeps its chains. A guide's draws are one
    chain, about which R-hat and effective sample size say nothing.

    :param guide: what ``predict`` takes; or ``None`` with ``prior=True``, before any fit.
    :param num_samples: by default all stored samples, 2,048 of a posterior guide, and otherwise 200
        for a lifted model and 1,000 for another; fewer where the data are large.
    :param resample: correct a guide's draws by importance resampling. The arguments
        must then be the data of the fit.
    :param sites: the posterior's variables, in the terms of ``lift``; ``[]`` for none. By default
        a lifted model's patch, or all of a hand-written model's latent and deterministic sites.
    :param prior: add the groups ``prior`` and ``prior_predictive``.
    :param predictions: new inputs, for the groups ``predictions`` and its constant data. The first
        has the data sites, and the posterior's deterministic ones.
    :param dims: names for each variable's dimensions. Plates name theirs by default.
    :param coords: labels for named dimensions.
    :param batch_size: the rows that a lifted network is run on at a time.
    :param log_likelihood: with ``log_prior`` and ``constant_data``, whether to add those groups.
    """
    if guide is None and (not prior or resample or predictions is not None):
        raise TypeError("Without a guide there is only the prior. Pass prior=True, and no more.")
    fit = Fit(model, None) if guide is None else resolve(model, guide)
    args, kwargs = _arguments(model, *fit.columns.align((args, kwargs)))
    if num_samples is None:
        room = _USUAL_SCALARS // max(lengths_in((args, kwargs)), default=1)
        num_samples = min(fit.usual_draws(export=True), max(room, 200))
    check_num_samples(num_samples)
    if fit.record.rows.are_other(args):
        raise ValueError(
            f"The latent {fit.record.rows.local[0]!r} has a value for each training row. Pass "
            f"those rows, and any others as predictions=."
        )
    new = None
    if predictions is not None:
        new = with_missing_arguments(model, without_targets(model, False, fit.columns)(predictions))
        check_finite(new)
    seed, source = shared_seed(), fit
    if resample:
        source = resolve(fit.model, resampled(fit, [args], kwargs, num_samples))
        source.record = fit.record
    export = Export(fit, args, kwargs, num_samples, batch_size, sites, copies=1 + prior)
    if guide is None:
        latents = latents_of(model, args, kwargs)
    else:
        draws = Draws(source, num_samples, seed=seed, equal_weights=True)
        latents = export.add_posterior(draws.samples(args, kwargs), new, log_likelihood, log_prior)
    if prior:
        export.add_prior(latents, seed + num_samples)

    groups, first = export.groups, export.first
    observed = {name: with_gaps(y) for name, y in first.observed.items()}
    groups["observed_data"] = {name: to_numpy(y).copy() for name, y in observed.items()}
    names: dict[str, Sequence[str | None]] = {"component": ["choice"], **first.plates}
    if constant_data:
        groups["constant_data"] = _constants(model, args, kwargs, observed)
        groups["predictions_constant_data"] = {} if new is None else _constants(model, new, {}, {})
        if isinstance(model, LiftedModel):
            names |= {name: ["data"] for name in groups["constant_data"]}
    _check_dims(dims or {}, groups)
    if fit.posterior is None:
        _warn_about_loo(groups["log_likelihood"], len(export.distinct))
    if caveat := fit.caveat():
        warnings.warn(caveat, stacklevel=3)
    counted = {name: to_numpy(seen) for name, seen in first.counted.items()}
    # A module keeps its own parameters.
    params = {k: t for k, t in first.params.items() if fit.module is None and "$$$" not in k}
    note = note_on(fit.record, {name: safe_name(name) for name in latents}, params, caveat)
    return assemble(groups, names | dict(dims or {}), coords or {}, counted, fit.num_chains, note)


def _arguments(
    model: Model, args: Arguments, kwargs: Keywords
) -> tuple[Arguments, dict[str, Data]]:
    if isinstance(model, LiftedModel):
        given = signature_of(model).bind(*args, **kwargs).arguments
        x, y = given["x"], given.get("y")
        whole = x if y is None else (x, y)
        labelled = y is not None or (isinstance(x, Mapping) and split_batch(x)[1] is not None)
        args = with_targets(model)(whole) if labelled else without_targets(model, False)(x)
        return args, {}
    return as_the_model_takes(model, args, kwargs)


def _constants(
    model: Model, args: Arguments, kwargs: Keywords, observed: dict[str, Tensor]
) -> Arrays:
    """The model's tensor arguments that are not observations, under their own names."""
    given = dict(signature_of(model).bind(*args, **kwargs).arguments)
    if isinstance(model, LiftedModel):
        given.pop("y", None)
        observed = {}
    flat: dict[str, object] = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            taken = given.keys() - {name} | flat.keys()
            flat.update(
                {f"{name}_{k}" if k in taken else str(k): item for k, item in value.items()}
            )
        elif isinstance(value, tuple | list):
            flat.update({f"{name}_{i}": item for i, item in enumerate(value)})
        else:
            flat[name] = value

    def is_observed(value: Tensor) -> bool:
        same = (y for y in observed.values() if y.shape == value.shape)
        return any(
            ((y == value.to(y.device)) | y.isnan()).all() and not y.isnan().all() for y in same
        )

    return {
        name: to_numpy(value).copy()
        for name, value in flat.items()
        if isinstance(value, Tensor) and not is_observed(value)
    }


def _check_dims(dims: Mapping[str, Sequence[str]], groups: dict[str, Arrays]) -> None:
    known = sorted({name for arrays in groups.values() for name in arrays})
    for name, labels in dims.items():
        if name not in known or isinstance(labels, str):
            raise ValueError(
                f"dims must map variables to lists of names, but it has {name!r}: {labels!r}. "
                f"The variables are {known[:12]}."
            )


def _warn_about_loo(log_likelihood: Arrays, distinct: int) -> None:
    if not log_likelihood:
        return
    variation = sum(array.var(0, dtype=np.float64).sum() for array in log_likelihood.values())
    if distinct < FEWEST_DISTINCT:
        cause = f"too few: {distinct} distinct, where it needs {FEWEST_DISTINCT} or more"
    elif variation < LEAST_VARIATION:
        cause = f"too alike: they amount to {variation:.2g} effective parameters"
    else:
        return
    warnings.warn(
        f"az.loo and az.compare would mean nothing here, since the draws are {cause}. Compare on "
        "held-out data with diagnostics.compare; log_likelihood=False silences this.",
        stacklevel=4,
    )
