"""Fit a temperature, or a factor on the noise scale, and perhaps the spread, after training."""

import math
import warnings

import torch
from torch import Tensor

from .._data import Batch, Batches, Data, digest
from .._family import row_weights
from .._fits import Fit, HeldOut, Sample, Source, batches_for, mark_fitted, provenance_of, resolve
from .._guide import state_of
from .._model import Likelihood, Model, bind

_LOG_WIDEST = math.log(10)


@torch.no_grad()
def calibrate(
    model: Model,
    guide: Source,
    data: Data,
    *,
    out_of_bag: bool = False,
    coverage: float | None = None,
    spread: bool = False,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> float:
    """Maximise the predictive likelihood of held-out ``data`` over one factor, and return it.

    For ``"normal"`` and ``"heteroscedastic"`` it multiplies the noise scale, which training rows
    make too small. For classes it is a temperature on every draw's logits. It is kept in
    ``model.likelihood.temperature``, is saved with the model, and is replaced by ``fit``.

    :param out_of_bag: ``data`` are the training rows of ``fit(..., bootstrap=True)``, in the same
        order. Each is predicted only by the components that gave it no weight.
    :param coverage: for regression, choose a factor for each output, at which central intervals
        of this probability hold a new target at least that often. It returns their geometric mean.
    :param spread: first move the guide's components apart or together, up to tenfold, to where
        they predict ``data`` best. That takes about ten passes over the data.
    """
    fit = resolve(model, guide)
    heads = list(dict.fromkeys(_head(member, site) for member in fit.members))
    if coverage is not None and not (heads[0].tempers == "scale" and 0 < coverage < 1):
        raise ValueError("coverage is for regression, and must lie between 0 and 1, as in 0.9.")
    batches = batches_for(fit, data, batch_size)
    seed, count = _bags(fit, batches) if out_of_bag else (0, 0)

    def unseen(sample: Sample, batch: Batch) -> Tensor:
        assert sample.index is not None and batch.rows is not None
        return row_weights(seed, count, sample.index, batch.rows) == 0

    rows = HeldOut(fit, batches, num_samples or count or None, site, unseen if out_of_bag else None)
    if spread:
        _rescale(fit, rows)
    factor = (
        torch.tensor(rows.likeliest()[0], device="cpu")
        if coverage is None
        else rows.covering(coverage, heads[0])
    )
    for head in heads:
        head.temperature = head.temperature * factor.to(head.temperature)
    return float(factor.log().mean().exp())


def _head(fit: Fit, site: str | None) -> Likelihood:
    heads = {} if fit.lifted is None else fit.lifted.likelihood.heads()
    if len(heads) > 1 and site not in heads:
        raise ValueError(f"Say which head to calibrate with site=. They are {list(heads)}.")
    head = heads.get(site or next(iter(heads), ""))
    if head is None or not head.tempers:
        raise TypeError(
            "calibrate needs a lifted model with one of the built-in likelihoods that have logits "
            "or a noise scale, or with a Likelihood that says what it `tempers`."
        )
    return head


def _rescale(fit: Fit, rows: HeldOut) -> None:
    """Search for the spread at which the best temperature does best, and leave the fit there."""
    from scipy.optimize import minimize_scalar

    components = fit.components
    if components is None or fit.posterior or components.pin_zero or len(fit.guide.weights) < 2:
        raise TypeError("spread=True needs a plain EnsemblePatchGuide with several components.")
    if state_of(fit.guide).statistics(fit.guide):
        raise ValueError(
            "Each component has BatchNorm statistics of its own, which another spread would "
            "outdate. Train with per_example=True, or leave spread out."
        )
    learned = components.learned()
    kept = {name: learned[name].detach().clone() for name in components.carriers()}

    def move_to(log_factor: float) -> None:
        for name, means in kept.items():
            learned[name].detach().copy_(means)
        if log_factor:
            components.rescale(math.exp(log_factor), list(kept))

    def nll(log_factor: float) -> float:
        move_to(log_factor)
        return rows.likeliest()[1]

    chosen = 0.0
    try:
        bounds, options = (-_LOG_WIDEST, _LOG_WIDEST), {"xatol": 0.1}
        best = minimize_scalar(nll, bounds=bounds, method="bounded", options=options)
        chosen = best.x if best.fun < nll(0.0) else 0.0
    finally:
        move_to(chosen)
    mark_fitted(fit.model, fit.guide)


def _bags(fit: Fit, batches: Batches) -> tuple[int, int]:
    """The seed of the rows' weights, and the number of components."""
    model, components = fit.lifted, fit.components
    if not (model and components and components.resampled and components.resampled.bootstrap):
        raise ValueError("out_of_bag=True needs a guide that was fitted with bootstrap=True.")
    if batches.args is None or batches.num_rows != model.num_data:
        raise ValueError(
            f"out_of_bag=True needs all {model.num_data} training rows, as a tuple (x, y) in "
            "their original order."
        )
    if provenance_of(fit.guide).targets not in (None, digest(batches.args[1])):
        raise ValueError(
            "These are not the targets that the guide was fitted to, in their order, so nobody "
            "knows which rows a component never saw. Pass the training rows as they were."
        )
    if bind(model).trainable_points() or len(components.patch) < len(model.site_names):
        warnings.warn(
            "The weights outside the patch have seen every row, so out-of-bag rows are not "
            "wholly unseen and the factor may be too small. Hold rows out, or patch all weights.",
            stacklevel=4,
        )
    return components.resampled.seed, components.mixture.num_components
