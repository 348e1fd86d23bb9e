"""``to_arviz``."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .._core.batches import Arguments
from .._core.processes import shared_seed
from .._core.tensors import Data, Keywords, check_finite, lengths_in, require_memory, tensors_in
from .._program.calling import (
    Model,
    model_argument,
    signature_of,
    split_batch,
    with_missing_arguments,
    with_targets,
    without_targets,
)
from .._program.program import Sample
from ..network.layers import has_own_sites
from ..network.lifted import LiftedModel
from ..network.selection import Sites, Weight, select_sites
from ..prediction.draws import Draws
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..prediction.request import check_num_samples
from .groups import Exported, assemble, to_numpy
from .outcome import Outcome, prior_guide, run_draw
from .verdict import resampled

FEWEST_DISTINCT = 100
LEAST_VARIATION = 0.25
_USUAL_SCALARS = 2**27

Arrays = dict[str, np.ndarray]


@torch.no_grad()
def to_arviz(
    model: Model,
    guide: Source,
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

    :param num_samples: by default all stored samples, 2,048 of a posterior guide, and otherwise 200
        for a lifted model and 1,000 for another; fewer where the data are large.
    :param resample: correct a posterior guide's draws by importance resampling. The arguments
        must then be the data of the fit.
    :param sites: the posterior's variables, in the terms of ``lift``; ``[]`` for none. By default
        a lifted model's patch, or all of a hand-written model's latent and deterministic sites.
    :param prior: add the groups ``prior`` and ``prior_predictive``.
    :param predictions: new inputs, for the groups ``predictions`` and its constant data.
    :param dims: names for each variable's dimensions. Plates name theirs by default.
    :param coords: labels for named dimensions.
    :param batch_size: the rows that a lifted network is run on at a time.
    :param log_likelihood: with ``log_prior`` and ``constant_data``, whether to add those groups.
    """
    fit = resolve(model, guide)
    args, kwargs = _arguments(model, *fit.columns.align((args, kwargs)))
    if num_samples is None:
        room = _USUAL_SCALARS // max(lengths_in((args, kwargs)), default=1)
        num_samples = min(fit.usual_draws(export=True), max(room, 200))
    check_num_samples(num_samples)
    seed, source = shared_seed(), fit
    if resample:
        source = resolve(model, resampled(fit, [args], kwargs, num_samples))
    if fit.record.rows.are_other(args):
        raise ValueError(
            f"The latent {fit.record.rows.local[0]!r} has a value for each training row. Pass "
            f"those rows, and any others as predictions=."
        )
    groups: dict[str, Arrays] = defaultdict(dict)
    new = None
    if predictions is not None:
        new = with_missing_arguments(model, without_targets(model, False, fit.columns)(predictions))
        check_finite(new)
    networks = set()
    draws = Draws(source, num_samples, seed=seed, equal_weights=True)
    for number, sample in enumerate(draws.samples(args, kwargs)):
        outcome = run_draw(sample, args, kwargs, batch_size)
        if number == 0:
            first, latents = outcome, set(sample.values)
            chosen = _posterior_sites(fit, sites, outcome)
        variables = {
            "posterior": {name: outcome.latent[name] for name in chosen},
            "posterior_predictive": outcome.simulated,
            "sample_stats": {**_choices(sample), **sample.stats},
            "log_prior": {k: v for k, v in outcome.log_prior.items() if log_prior and k in chosen},
            "log_likelihood": outcome.log_likelihood if log_likelihood else {},
            "predictions": {} if new is None else run_draw(sample, new, {}, batch_size).simulated,
        }
        if number == 0:
            _require_room(variables, num_samples * (2 if prior else 1))
        _store(groups, variables, number, num_samples)
        networks.add(_identity(sample))
    for arrays in groups.values():  # Stored samples may be fewer than were asked for.
        arrays.update({name: array[: number + 1] for name, array in arrays.items()})
    if prior:
        from_prior = resolve(model, prior_guide(model, latents))
        draws = Draws(from_prior, num_samples, seed=seed + num_samples)
        for number, sample in enumerate(draws.samples(args, kwargs)):
            outcome = run_draw(sample, args, kwargs, batch_size)
            # Gains are sites only where a guide supplies them.
            drawn = {name: outcome.latent[name] for name in chosen if name in outcome.latent}
            variables = {"prior": drawn, "prior_predictive": outcome.simulated}
            _store(groups, variables, number, num_samples)

    groups["observed_data"] = {name: to_numpy(y).copy() for name, y in first.observed.items()}
    names: dict[str, Sequence[str | None]] = {"component": ["choice"], **first.plates}
    if constant_data:
        groups["constant_data"] = _constants(model, args, kwargs, first.observed)
        groups["predictions_constant_data"] = {} if new is None else _constants(model, new, {}, {})
        if isinstance(model, LiftedModel):
            names |= {name: ["data"] for name in groups["constant_data"]}
    _check_dims(dims or {}, groups)
    if fit.posterior is None:
        _warn_about_loo(groups["log_likelihood"], len(networks))
    if caveat := fit.caveat():
        warnings.warn(caveat, stacklevel=3)
    counted = {name: to_numpy(seen) for name, seen in first.counted.items()}
    return assemble(groups, names | dict(dims or {}), coords or {}, counted, fit.num_chains)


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
    return tuple(map(model_argument, args)), model_argument(kwargs)


def _posterior_sites(fit: Fit, sites: Sites | None, outcome: Outcome) -> list[str]:
    candidates: dict[str, Weight | None] = dict.fromkeys(outcome.latent)
    runner, components = fit.lifted and fit.lifted.bind(), fit.members[0].components
    if runner:
        candidates |= {
            name: runner.weight(name) for name in runner.site_map.shapes if name in candidates
        }
    if sites is not None:
        return [] if sites in ([], ()) else select_sites(sites, candidates)
    if runner and not has_own_sites(runner.net):
        if components is not None and components.mixture.num_components > 1:
            return [
                name for name in components.keys if name in (*components.patch, *components.shared)
            ]
        if not runner.points and runner.site_map.output_layers:
            return select_sites("patch", candidates)
    return list(candidates)


def _choices(sample: Sample) -> dict[str, Tensor]:
    """Which fit of an ensemble, or which components of a mixture, made the draw."""
    if sample.member is not None:
        return {"component": torch.tensor(sample.member, dtype=torch.int32)}
    return {} if sample.index is None else {"component": sample.index.int().squeeze(0)}


def _identity(sample: Sample) -> object:
    """The same for two draws that are the same network, but for negligible noise."""
    if sample.index is not None and sample.is_point:
        return sample.member, hash(to_numpy(sample.index).tobytes())
    return sample.member, tuple(float(value.double().sum()) for value in sample.values.values())


def _require_room(variables: dict[str, dict[str, Tensor]], num_samples: int) -> None:
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(variables))
    require_memory(
        size * num_samples,
        f"The export of {num_samples:,} draws",
        "Lower num_samples, choose fewer sites (sites=[] for none), or pass fewer rows.",
    )


def _store(
    groups: dict[str, Arrays], variables: dict[str, dict[str, Tensor]], number: int, count: int
) -> None:
    for group, tensors in variables.items():
        for name, tensor in tensors.items():
            array = to_numpy(tensor)
            if number == 0:
                groups[group][name] = np.empty((count, *array.shape), array.dtype)
            groups[group][name][number] = array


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
