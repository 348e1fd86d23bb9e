"""``retrofit``: the Laplace approximation as the posterior of a network that has been trained."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypedDict, Unpack

import torch
from torch import nn
from tqdm.auto import tqdm

from .._core.batches import Batch, Batches, is_stream
from .._core.distributions import has_classes
from .._core.processes import randomness_kept
from .._core.tensors import Data, check_option
from .._program.direct import DirectProgram
from ..guide.guide import EnsemblePatchGuide
from ..network.describing import Described
from ..network.lifted import LiftedModel
from ..network.lifting import lift
from ..network.likelihood import Likelihood
from ..network.output_layer import Output
from ..network.selection import Sites
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from ..prediction.temperature import set_temperature
from .approximation import LinearisedLaplace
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
from .layers import layer_of
from .linearisation import Linearisation, NetworkAtPoint
from .noise import fit_noise
from .posthoc import PostHocLaplace
from .prior_precision import effective_parameters, evidence_precision
from .scaling import (
    Factors,
    Reference,
    best_factors,
    largest_scale_within_tolerance,
    variance_preserving_factors,
)
from .selection import (
    MOST_BACKWARD,
    MOST_INPUTS,
    MOST_OUTPUTS,
    Budget,
    LayerTrace,
    Structure,
    select_ggn,
    select_layers,
    select_watched,
    trace_layers,
)
from .weights import draw_from_laplace
from .widening import can_widen

_BUDGET, _FEATURE_AXES = Budget(rank=512, scalars=2**22, most_scalars=2**24), 256
_MOST_LOW_RANK_OUTPUTS = 2**14
"""A low-rank GGN is summed over so many outputs at most, each of which stands for more."""
_SOURCES = {
    "held": "held-out rows",
    "training": "the training rows alone (see holdout=)",
    "inputs": "inputs without targets, so no temperature or noise is calibrated (see holdout=)",
}
_UNKNOWN_NOISE = (
    "Without targets the noise cannot be calibrated, so it keeps the likelihood's own value and "
    "the intervals' widths mean little. Pass some rows with their targets as holdout=."
)


class LiftOptions(TypedDict, total=False):
    output: Output | None
    class_dim: int | None
    ignore_index: int | None


_LIFT_OPTIONS = tuple(LiftOptions.__annotations__)


@torch.inference_mode(False)
@torch.no_grad()
def retrofit(
    net: nn.Module,
    likelihood: Described,
    data: Data,
    holdout: Data = None,
    *,
    sites: Sites = "auto",
    scale: Structure = "auto",
    batch_size: int | None = None,
    progress: bool = True,
    **options: Unpack[LiftOptions],
) -> tuple[LiftedModel, EnsemblePatchGuide]:
    """The linearised Laplace approximation of a trained network, as a model and a fitted guide.

    The guide is a Gaussian round the weights, which stay as they are. Its precision is the GGN of
    ``data``, plus the prior's that maximises the marginal likelihood. The model is the network,
    linearised in those weights. ``guide.summary()`` says what was chosen.

    :param likelihood: as for ``lift``, with one head.
    :param data: the rows that the network was trained on, as for ``fit``, or rows like them. The
        GGN needs no targets, so the inputs alone will do. A loader is streamed.
    :param holdout: rows that it was not trained on. They set what is familiar, and with their
        targets the temperature or the noise, and the covariance's scale.
    :param sites: the weights that are uncertain, in the terms of ``lift``. By default ``"all"`` of
        a small network with few outputs, the ``"patch"`` of a larger regression, and otherwise the
        ``"output"`` layer. Only linear, convolution and normalisation layers count.
    :param scale: the GGN's structure: ``"low_rank"``, or ``"kronecker"`` for KFAC. By default the
        first for a regression, where the weights are few enough.
    :param options: ``lift``'s ``output``, ``class_dim`` and ``ignore_index``.
    """
    check_option("scale", scale, Structure)
    if odd := options.keys() - {*_LIFT_OPTIONS}:
        raise TypeError(f"retrofit takes no {min(odd)}=. Of lift's options it has {_LIFT_OPTIONS}.")
    if isinstance(holdout, float | str) or data is None:
        raise TypeError(
            "retrofit needs the training rows as data, and any other rows as holdout=(x, y). It "
            "cannot hold out a share of the data, since the network has seen them all."
        )
    model = lift(net, likelihood, num_data=1, sites="output", prior_centre="zero", **options)
    fit = Fit(model, None)
    fit.require_direct("retrofit")
    fit.columns.learn(() if is_stream(data) else data)
    rows = rereadable_batches(fit, data, batch_size)
    held = None if holdout is None else rereadable_batches(fit, holdout, batch_size)
    with randomness_kept(rows.generator, seed=0):
        laplace = _laplace_of(model, rows, held, sites, scale, progress)
    if progress:
        print(laplace.summary, file=sys.stderr)
    return model, _guide_for(model, laplace)


def _laplace_of(
    model: LiftedModel,
    rows: Batches,
    held: Batches | None,
    sites: Sites,
    structure: Structure,
    progress: bool,
) -> PostHocLaplace:
    """The approximation. The model gets its noise, its temperature and its number of rows."""
    head, network = model.likelihood, NetworkAtPoint.of(DirectProgram(model, None).evaluation, {})
    trace = trace_layers(network, rows.first())
    site, linearisation = _linearisation(trace, sites)
    linearisation, ggn = select_ggn(trace, site, linearisation, structure, _BUDGET)
    labelled = next(filter(has_targets, (held, rows)), None)
    if labelled is not None:
        fit_noise(head, network, labelled)
    elif any(parameter.requires_grad for parameter in head.parameters()):
        warnings.warn(_UNKNOWN_NOISE, stacklevel=5)
    is_judged = held is not None and labelled is held

    count = rows.num_rows
    if count and isinstance(ggn, LowRankGGN):
        count = min(count, _MOST_LOW_RANK_OUTPUTS // linearisation.width)
    weight = rows.num_rows / count if count and rows.num_rows else 1.0
    reference_rows, most = (
        (rows, MOST_TRAINING_ROWS) if held is None else (held, MOST_HELD_OUT_ROWS)
    )
    total = count and count + min(reference_rows.num_rows or most, most)
    with tqdm(total=total, unit="row", disable=not progress) as bar:
        batches = _counted(rows.some(count) if count and weight > 1 else rows.epoch(), bar)
        empty = {site: (linearisation, ggn)}
        sums = sum_training_rows(network, empty, select_watched(trace), batches, weight)
        curvature, eigenvalues = sums.curvatures[site], ggn.eigenvalues()
        targets = curvature.targets if labelled is rows and head.tempers == "scale" else math.inf
        precision = evidence_precision(eigenvalues, count_weights(trace, linearisation), targets)
        laplace = unscaled_laplace(trace, sums, {site: precision}, _FEATURE_AXES)
        batches = _counted(reference_rows.some(most), bar)
        laplace, references = rank_reference_rows(
            laplace, network, batches, seen=Seen(sums, {site: precision}) if held is None else None
        )
        if held is not None and not is_judged:  # The training rows have to set the scale.
            unscored = replace(laplace, ood_score=None)
            references = rank_reference_rows(unscored, network, rows.some(MOST_TRAINING_ROWS))[1]
        bar.total = bar.n

    gamma, reference = effective_parameters(eigenvalues, precision), references[site]
    if is_judged:
        temperature, scale = best_factors(reference, head)
    else:
        leverage = mean_leverage(curvature, gamma)
        temperature, scale = _factors_without_holdout(reference, head, leverage, labelled is rows)
    on_variance = temperature if head.tempers == "scale" else torch.ones_like(temperature)
    scaled = laplace.heads[site].calibrated(head.temperature, on_variance, scale)
    set_temperature(
        head,
        head.temperature * temperature.to(head.temperature),
        lambda: (batch.logit_draws(scale) for batch in reference),
    )
    model.num_data = rows.num_rows or sums.rows
    source = _SOURCES["held" if is_judged else "training" if labelled is rows else "inputs"]
    summary = _summary(trace, scaled, head, gamma, source)
    return replace(laplace, heads={site: scaled}, is_posterior=True, summary=summary)


def _counted(batches: Iterable[Batch], bar: tqdm) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        bar.update(batch.size)


def _linearisation(trace: LayerTrace, sites: Sites) -> tuple[str, Linearisation]:
    site, distribution = next(iter(trace.distributions.items()))
    has_one_head = len(trace.network.likelihood.heads()) == 1
    if not (has_one_head and (can_widen(distribution) or has_classes(distribution))):
        raise TypeError(
            "retrofit needs a likelihood with one head, whose distribution is of classes or is a "
            "normal, Student t, Laplace, log-normal, gamma, Poisson or negative binomial. For any "
            "other, use lift and fit."
        )
    if (linearisation := select_layers(trace, site, sites, portable=False)) is None:
        raise ValueError(
            "retrofit found no layer to linearise. It needs a linear or convolution output layer "
            f"with the rows first, weights of its own, and at most {MOST_INPUTS:,} inputs and "
            f"{MOST_OUTPUTS:,} outputs. With more than {MOST_BACKWARD} outputs for a row, nothing "
            "but pooling may follow it. Name the layer with output=, or use lift and fit."
        )
    return site, linearisation


def _factors_without_holdout(
    reference: Reference, head: Likelihood, leverage: float, is_labelled: bool
) -> Factors:
    if has_classes(reference[0].distribution):
        return Factors(torch.ones((), device="cpu"), largest_scale_within_tolerance(reference))
    fits_noise = is_labelled and bool(head.tempers)
    noise, scale = variance_preserving_factors(reference, fits_noise, leverage, None)
    if fits_noise:  # Generalised cross-validation (Golub, Heath and Wahba, 1979).
        noise = noise * best_factors(reference, head, widens=False).temperature / (1 - leverage)
    return Factors(noise, scale)


def _summary(
    trace: LayerTrace, laplace: LinearisedLaplace, head: Likelihood, gamma: float, source: str
) -> str:
    linearisation = laplace.linearisation
    count = len({layer_of(block) for block in linearisation.blocks})
    if any(trace.weights[name].role == "other" for name in linearisation.weights):
        layers = "1 layer" if count == 1 else f"{count} layers"
    else:
        layers = "the output layer" if count == 1 else f"the patch ({count} layers)"
    findings = [f"{gamma:.3g} effective parameters"]
    if head.tempers == "logits":
        findings.append(f"temperature {float(head.temperature):.3g}")
    elif head.name in ("normal", "student_t"):
        noise = head.get_parameter("log_scale").exp() * head.temperature.flatten()
        findings.append(f"noise {float(noise.mean()):.3g}")
    return (
        f"Linearised Laplace over {layers}, {count_weights(trace, linearisation):,} weights, with "
        f"a {laplace.covariance.name} GGN; from the evidence and {source}: {', '.join(findings)}."
    )


def _guide_for(model: LiftedModel, laplace: PostHocLaplace) -> EnsemblePatchGuide:
    """Make the linearised weights the model's sites, and return the guide that draws them."""
    (head,) = laplace.heads.values()
    model.set_sites(head.linearisation.weights)
    priors = zip(
        head.linearisation.blocks, (head.scale * head.covariance.priors).tolist(), strict=True
    )
    model.prior.scales = {name: prior for block, prior in priors for name in block}
    guide = EnsemblePatchGuide.map(model)
    draw_from_laplace(guide)
    fit = resolve(model, guide, to_change=True)
    model.posthoc = laplace.at_point({}, fit.fitted_tensors())
    fit.mark_fitted()
    return guide
