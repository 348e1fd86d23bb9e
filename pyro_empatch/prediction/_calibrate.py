"""Fit one number after training: a temperature, or a factor on the noise scale."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Normal

from .._data.batches import Shard, TensorBatches
from .._data.processes import shared_seed
from .._family.resampling import row_weights
from ..guide import EnsemblePatchGuide
from ..network import LiftedModel
from ..network._calling import Model
from ..network._likelihoods import Custom
from ._chunks import per_row
from ._draws import Draws, members_of
from ._predict import distributions, held_out_batches, require_targets
from ._result import class_log_probs
from ._running import predicting

_LOG_WIDEST = math.log(1000)


def calibrate(
    model: Model,
    guide: Any,
    data: Any,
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
    models = list(dict.fromkeys(member for member, _ in members_of(model, guide)))
    if not all(isinstance(m, LiftedModel) and not isinstance(m.likelihood, Custom) for m in models):
        raise TypeError("calibrate needs a lifted model with one of the four built-in likelihoods.")
    regression = models[0].likelihood.name in ("normal", "heteroscedastic")  # type: ignore[attr-defined]
    if coverage is not None and not (regression and 0 < coverage < 1):
        raise ValueError("coverage is for regression, and must lie between 0 and 1, as in 0.9.")
    batches = held_out_batches(model, data, batch_size)
    if out_of_bag:
        _check_out_of_bag(model, guide, batches)
        num_samples = num_samples or guide.num_components
    draws = Draws(model, guide, num_samples, shared_seed(Shard()))
    parts = []
    with predicting(model, guide):
        for batch in batches.epoch():
            samples, each, targets = zip(*distributions(draws, batch.args), strict=True)
            y = require_targets(targets[0])
            weights = torch.tensor([s.weight for s in samples], device=y.device)[:, None]
            weights = weights.expand(-1, len(y))
            if out_of_bag and batch.rows is not None:
                index = torch.stack([sample.index for sample in samples])
                bag = row_weights(guide._resampling_seed, guide.num_components, index, batch.rows)
                weights = weights * (bag == 0)
            parts.append(_Rows(each, y, weights))
    if not any(part.usable.any() for part in parts):
        raise ValueError("No row is out of bag for any component. Use more components.")

    factor = _likeliest(parts) if coverage is None else _covering(parts, coverage)
    for member in models:
        member.likelihood.temperature.mul_(factor)  # type: ignore[attr-defined]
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

    def __init__(self, each: tuple[Any, ...], y: Tensor, weights: Tensor) -> None:
        self.y = y
        self.usable = weights.sum(0) > 0
        self.log_weights = (weights / weights.sum(0)).log()
        self.logits = None
        if isinstance(each[0], Normal):
            self.loc = torch.stack([d.loc for d in each])
            self.scale = torch.stack([d.scale for d in each])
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


def _check_out_of_bag(model: Any, guide: Any, batches: Any) -> None:
    if not isinstance(guide, EnsemblePatchGuide) or not guide._bootstrapped:
        raise ValueError("out_of_bag=True needs a guide that was fitted with bootstrap=True.")
    if not isinstance(batches, TensorBatches) or batches.num_rows != model.num_data:
        raise ValueError(
            f"out_of_bag=True needs all {model.num_data} training rows, as a tuple (x, y) in "
            "their original order."
        )
    if model._trainable_points() or len(guide._patch) < len(model.site_names):
        warnings.warn(
            "The weights outside the patch have seen every row, so out-of-bag rows are not "
            "wholly unseen and the factor may be too small. Hold rows out, or patch all weights.",
            stacklevel=3,
        )
