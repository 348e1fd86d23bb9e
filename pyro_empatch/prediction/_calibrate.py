"""Fit one number after training: a temperature, or a factor on the noise scale."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from .._data import Batches, Data, shared_seed
from .._family import row_weights
from .._fits import Draws, Fit, Plan, Source, batches_for, require_targets, resolve
from .._model import Model, bind
from .._predictive import class_log_probs, per_row, stacked_normals

_LOG_WIDEST = math.log(1000)


@torch.no_grad()
def calibrate(
    model: Model,
    guide: Source,
    data: Data,
    *,
    out_of_bag: bool = False,
    coverage: float | None = None,
    num_samples: int | None = None,
    batch_size: int | None = None,
) -> float:
    """Maximise the predictive likelihood of held-out ``data`` over one factor, and return it.

    For ``"normal"`` and ``"heteroscedastic"`` it multiplies the noise scale, which training rows
    make too small. For classes it is a temperature on every draw's logits. It is kept in
    ``model.likelihood.temperature``, is saved with the model, and is reset by ``fit``.

    :param out_of_bag: ``data`` are the training rows of ``fit(..., bootstrap=True)``, in the same
        order. Each is predicted only by the components that gave it no weight.
    :param coverage: for regression, choose the factor at which central intervals of this
        probability hold that share of the targets. Outliers sway it less than the likelihood.
    """
    fit = resolve(model, guide)
    heads = list(dict.fromkeys(each.lifted.likelihood for each in fit.members if each.lifted))
    if not all(each.lifted and each.lifted.likelihood.tempers for each in fit.members):
        raise TypeError(
            "calibrate needs a lifted model with one of the four built-in likelihoods, "
            "or with a Likelihood that says what it `tempers`."
        )
    if coverage is not None and not (heads[0].tempers == "scale" and 0 < coverage < 1):
        raise ValueError("coverage is for regression, and must lie between 0 and 1, as in 0.9.")
    batches = batches_for(fit, data, batch_size)
    seed, count = _bags(fit, batches) if out_of_bag else (0, 0)
    draws, parts = Draws(fit, num_samples or count or num_samples, Plan(shared_seed())), []
    for batch in batches.epoch():
        samples, each, targets = zip(*draws.distributions(batch.args), strict=True)
        y = require_targets(targets[0])
        weights = torch.tensor([s.weight for s in samples], device=y.device)[:, None]
        weights = weights.expand(-1, len(y))
        if out_of_bag and batch.rows is not None:
            index = torch.stack([sample.index for sample in samples])
            weights = weights * (row_weights(seed, count, index, batch.rows) == 0)
        parts.append(_Rows(each, y, weights))
    if not any(part.usable.any() for part in parts):
        raise ValueError("No row is out of bag for any component. Use more components.")

    factor = _likeliest(parts) if coverage is None else _covering(parts, coverage)
    for head in heads:
        head.temperature.mul_(factor)
    return factor


def _likeliest(parts: list["_Rows"]) -> float:
    from scipy.optimize import minimize_scalar

    best = minimize_scalar(
        lambda log_factor: sum(part.nll(math.exp(log_factor)) for part in parts),
        bounds=(-_LOG_WIDEST, _LOG_WIDEST),
        method="bounded",
    )
    return math.exp(best.x)


def _covering(parts: list["_Rows"], coverage: float) -> float:
    from scipy.optimize import bisect

    def excess(log_factor: float) -> float:
        levels = torch.cat([part.levels(math.exp(log_factor)) for part in parts])
        return float((2 * levels - 1).abs().quantile(coverage)) - coverage

    if excess(-_LOG_WIDEST) * excess(_LOG_WIDEST) > 0:
        raise ValueError(
            f"No noise scale gives a coverage of {coverage}: the draws' disagreement alone covers "
            "more, or the fit is far off. Leave coverage out, to maximise the likelihood."
        )
    return math.exp(bisect(excess, -_LOG_WIDEST, _LOG_WIDEST, xtol=1e-4))


class _Rows:
    """Every draw's prediction for one batch, with each row's weights on the draws."""

    def __init__(self, each: Sequence[Distribution], y: Tensor, weights: Tensor) -> None:
        self.y = y
        self.usable = weights.sum(0) > 0
        self.log_weights = (weights / weights.sum(0)).log()
        self.logits = None
        if normal := stacked_normals(each):
            self.loc, self.scale = normal.loc, normal.scale
        else:
            self.logits = torch.stack([class_log_probs(d) for d in each])  # type: ignore[misc]

    def levels(self, factor: float) -> Tensor:
        """The predictive distribution function at each target."""
        each = torch.special.ndtr((self.y - self.loc) / (self.scale * factor))
        each = each.reshape(*self.log_weights.shape, -1) * self.log_weights.exp()[..., None]
        return each.sum(0)[self.usable].flatten()

    def nll(self, factor: float) -> float:
        if self.logits is None:
            normal = Normal(self.loc, self.scale * factor, validate_args=False)
            terms = per_row(normal.log_prob(self.y), 1)
        else:
            labels = self.y.long().expand(self.logits.shape[:-1]).unsqueeze(-1)
            terms = (self.logits / factor).log_softmax(-1).gather(-1, labels)
        terms = terms.reshape(*self.log_weights.shape, -1) + self.log_weights[..., None]
        return -float(terms.logsumexp(0)[self.usable].double().sum())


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
    if bind(model).trainable_points() or len(components.patch) < len(model.site_names):
        warnings.warn(
            "The weights outside the patch have seen every row, so out-of-bag rows are not "
            "wholly unseen and the factor may be too small. Hold rows out, or patch all weights.",
            stacklevel=4,
        )
    return components.resampled.seed, components.mixture.num_components
