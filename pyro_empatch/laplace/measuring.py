"""``measure_doubt``: the Laplace approximation on top of a guide's own draws, as after ``fit``."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from .._core.batches import Batches
from .._core.processes import randomness_kept
from .._core.tensors import Data, is_count
from .._program.arguments import Model
from .._program.direct import DirectProgram
from ..network.lifted import LiftedModel
from ..prediction.draws import Draws
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from .fitting import (
    MOST_HELD_OUT_ROWS,
    MOST_TRAINING_ROWS,
    Seen,
    count_weights,
    has_targets,
    mean_leverage,
    rank_reference_rows,
    rereadable_batches,
    sum_training_rows,
    unscaled_laplace,
)
from .ggn import LowRankGGN
from .linearisation import NetworkAtPoint
from .posthoc import PostHocLaplace
from .prior_precision import effective_parameters, evidence_precision, weakened
from .scaling import best_factors, variance_preserving_factors, variance_ratios
from .selection import Budget, LayerTrace, select_ggn, select_layers, select_watched, trace_layers
from .weights import LaplaceComponents
from .widening import can_widen

_BUDGET = Budget(rank=256, scalars=2**20, most_scalars=2**22)
_AXES_SHARE, _FEWEST_AXES = 0.03, 16
"""The OOD score's axes take this share of the network's size, but are at least so many."""
_FEWEST_ROWS, _TRAINED_PER_MEASURED = 512, 20
"""After a run, a twentieth of the rows that it went through are read, within limits."""
_FEWEST_ROWS_OF_MANY_OUTPUTS = 256


def measure_doubt(
    model: Model,
    guide: Source,
    data: Data,
    holdout: Data = None,
    *,
    batch_size: int | None = None,
    max_rows: int = MOST_TRAINING_ROWS,
) -> None:
    """Add a linearised Laplace approximation and an out-of-distribution score to a fit.

    The first widens the bands of a regression's mixture away from the data, and the second is
    ``Prediction.unfamiliarity``. ``fit`` and ``Recipe`` end with this. Call it after other
    training, or on a fit from an older file. It reads about ``max_rows`` of the training ``data``,
    changes no weight, and replaces what it measured before.

    :param holdout: rows that were not trained on. They say what is familiar, and with their
        targets how much of the error is noise. Without targets, the bands there keep their width.
    """
    if not is_count(max_rows):
        raise ValueError(f"max_rows must be a whole number, at least 1, not {max_rows!r}.")
    fit = resolve(model, guide)
    fit.require_direct("measure_doubt")
    for member in fit.members:
        if isinstance(member.components, LaplaceComponents):
            raise TypeError(
                "retrofit has made this fit's Laplace approximation. For other rows, call it again."
            )
        rows = rereadable_batches(member, data, batch_size)
        held = None if holdout is None else rereadable_batches(member, holdout, batch_size)
        _measure(member, rows, held, max_rows)


def measure_after_training(fit: Fit, rows: Batches, held: Batches | None, epochs: int) -> None:
    """Do the same on a few of a run's rows. If that fails, the run is still worth keeping."""
    wanted = _widens(fit) or held is not None
    if fit.lifted is None or not wanted or rows.is_one_shot or not fit.is_direct:
        return
    count = epochs * fit.lifted.num_data // _TRAINED_PER_MEASURED
    try:
        _measure(fit, rows, held, min(max(count, _FEWEST_ROWS), MOST_TRAINING_ROWS))
    except (RuntimeError, ValueError, LookupError, ArithmeticError, MemoryError) as error:
        warnings.warn(
            f"The fit is whole, but its Laplace pass failed ({error}), so its bands do not widen "
            "and it has no unfamiliarity. doubt=False silences this.",
            stacklevel=2,
        )


def _widens(fit: Fit) -> bool:
    return fit.components is not None and fit.components.varies


@torch.inference_mode(False)
@torch.no_grad()
def _measure(fit: Fit, rows: Batches, held: Batches | None, count: int) -> None:
    """Measure on about ``count`` of the training ``rows``. A failure leaves the fit as it was."""
    model = fit.lifted
    assert model is not None
    posthoc, model.posthoc = model.posthoc, None
    try:
        with randomness_kept(rows.generator, seed=0):
            posthoc = _laplace_of(fit, model, rows, held, count)
    finally:
        model.posthoc = posthoc


def _laplace_of(
    fit: Fit, model: LiftedModel, rows: Batches, held: Batches | None, count: int
) -> PostHocLaplace:
    draws, program = Draws(fit), DirectProgram(model, fit.record)
    point = _linearisation_point(fit, draws, program)
    network = NetworkAtPoint.of(program.evaluation, point)
    trace = trace_layers(network, rows.first())
    empty = {}
    for site, distribution in trace.distributions.items():
        wanted = _widens(fit) and can_widen(distribution)
        if wanted and (linearisation := select_layers(trace, site, "auto", portable=True)):
            empty[site] = select_ggn(trace, site, linearisation, "auto", _BUDGET)
    passes = max((head.width for head, _ in empty.values() if head.route == "backward"), default=1)
    count = max(count // passes, min(count, _FEWEST_ROWS_OF_MANY_OUTPUTS))
    weight = max((rows.num_rows or model.num_data) / count, 1)
    watched = select_watched(trace)
    # A stream may give other rows each time, and a low-rank GGN has to be asked about its own.
    is_exact = held is None and any(isinstance(ggn, LowRankGGN) for _, ggn in empty.values())
    kept = list(rows.some(count)) if is_exact else []
    sums = sum_training_rows(network, empty, watched, kept or rows.some(count), weight)

    precisions, leverages = {}, {}
    for site, curvature in sums.curvatures.items():
        eigenvalues = curvature.ggn.eigenvalues()
        precision = evidence_precision(eigenvalues, count_weights(trace, curvature.linearisation))
        # Weight decay has made the weights small, and with them the prior that they suggest.
        precisions[site] = weakened(curvature.ggn, precision)
        leverages[site] = mean_leverage(
            curvature, effective_parameters(eigenvalues, precisions[site])
        )
    laplace = unscaled_laplace(trace, sums, precisions, _feature_axes(trace, watched.layers))

    is_labelled = has_targets(held)
    if held is None:
        laplace, references = rank_reference_rows(
            laplace, network, kept or rows.some(count), seen=Seen(sums, precisions)
        )
    else:
        batches, scored = held.some(MOST_HELD_OUT_ROWS), draws if is_labelled else None
        laplace, references = rank_reference_rows(laplace, network, batches, draws=scored)
    heads = {}
    for site, reference in references.items():
        head = model.likelihood.heads()[site]
        if is_labelled:  # The draws are calibrated already, so their noise only gives way.
            noise, scale = best_factors(reference, head)
            noise = noise / best_factors(reference, head, widens=False).temperature
        else:
            if held is None:
                left_out = sums.curvatures[site].ggn.leave_one_out(precisions[site])
                left_out = None if left_out is None else left_out / weight  # A new row counts once.
            else:
                left_out = variance_ratios(reference)[1]
            noise, scale = variance_preserving_factors(
                reference, bool(head.tempers), leverages[site], left_out
            )
        calibrated = laplace.heads[site].calibrated(head.temperature, noise, scale)
        heads[site] = replace(calibrated, noise_factor=noise.tolist())
    return replace(laplace, heads=heads).at_point(point, fit.fitted_tensors())


def _linearisation_point(fit: Fit, draws: Draws, program: DirectProgram) -> dict[str, Tensor]:
    """The first default draw of a mixture, whose pass ``predict`` makes anyway; or else the mean.

    A mixture's own mean need not be a good network: free components may cancel there.
    """
    if fit.components is None or not fit.components.has_fixed_scale:
        return {}
    return {name: t.clone() for name, t in program.foreign_values(next(draws.samples())).items()}


def _feature_axes(trace: LayerTrace, layers: Sequence[str]) -> int:
    weights = sum(weight.numel() for weight in trace.network.runner.net.parameters())
    width = sum(map(trace.input_width, layers))
    return max(int(_AXES_SHARE * weights / max(width, 1)), _FEWEST_AXES)


def for_mean_network(
    fit: Fit, own: Mapping[str, Tensor], single: Fit, held: Batches | None
) -> PostHocLaplace | None:
    """What a ``single`` network keeps of the approximation of the ``fit`` whose mean it is.

    A widening stays at its point, where the fit's network held ``own``. Without one, the OOD score
    needs no other pass if it is ranked again among ``held`` rows.
    """
    if (laplace := cast(PostHocLaplace | None, fit.posthoc())) is None or single.lifted is None:
        return None
    heads = {site: head for site, head in laplace.heads.items() if not head.has_classes}
    point = {} if laplace.is_posterior or not heads else {**own, **laplace.point}
    laplace = replace(laplace, heads=heads, is_posterior=False).at_point(
        point, single.fitted_tensors()
    )
    if heads or held is None:
        return laplace if heads else None
    network = NetworkAtPoint.of(DirectProgram(single.lifted, single.record).evaluation, {})
    return rank_reference_rows(laplace, network, held.some(MOST_HELD_OUT_ROWS))[0]
