"""``diagnose``: have the components stayed apart, and is a posterior close to the truth?"""

import html
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core.distributions import per_row
from .._core.processes import shared_seed
from .._core.tensors import Data
from .._program.calling import Model, lifted_in
from ..guide.guide import EnsemblePatchGuide
from ..prediction.averaging import Averager
from ..prediction.batches import batches_for, require_targets, whole_data
from ..prediction.draws import Draws
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .verdict import Verdict, check_posterior, misplaced

if TYPE_CHECKING:
    import pandas

_LEAST_DISAGREEMENT = 0.01
_LEAST_PARAMETER_SHARE = 0.25

_CURE = (
    "The components have collapsed onto one point, so this guide reports almost no uncertainty "
    "about its latents. For a real posterior, fit EnsemblePatchGuide.posterior(model). For a "
    "network, use coupling='joint' with fit(..., bootstrap=True, anchor=True); if it is deep, a "
    "larger init_spread or a lower patch_lr also keeps them apart."
)
_NO_COLLAPSE = "No collapse found. That does not prove calibration."
_BOOTSTRAP = " The bootstrap estimates how a point estimate would vary over resampled rows."


@dataclass(frozen=True)
class Report:
    """What ``diagnose`` returns. ``advice`` says what was found, and what to do next.

    ``sites`` has each site's ``spread`` (the root mean square standard deviation of its scalars),
    its ``size`` (their root mean square) and the ratio, ``relative``. ``disagreement`` is the
    share of predictive uncertainty that comes from differences between draws.
    ``effective_parameters`` sums each row's variance of log-likelihood over the draws, as WAIC
    does; a posterior that the data determine has about as many as it has scalars.

    A posterior guide has NaN for those two, and a ``verdict`` instead: ``"good"``, ``"resample"``
    or ``"poor"``. It rests on whether the fit ``converged``, and on the ``shift`` of the worst
    scalar's quantiles from the posterior's, in standard deviations. ``doubtful`` has that for each
    site where it is too large. ``pareto_k`` and ``relative_ess`` describe the importance weights. A
    plain guide's verdict is ``"poor"`` or None.
    """

    sites: "pandas.DataFrame"
    disagreement: float
    effective_parameters: float
    num_scalars: int
    collapsed: bool
    verdict: Verdict | None = None
    advice: str = _NO_COLLAPSE
    converged: bool | None = None
    pareto_k: float | None = None
    relative_ess: float | None = None
    shift: float | None = None
    doubtful: dict[str, float] = field(default_factory=dict)

    def _findings(self) -> list[str]:
        if self.pareto_k is None:
            return [
                f"Disagreement between draws: {self.disagreement:.2%} of predictive uncertainty",
                f"Effective parameters: {self.effective_parameters:.3g} of {self.num_scalars:,}",
                self.advice,
            ]
        weights = f"Pareto k̂ = {self.pareto_k:.2f}, relative ESS = {self.relative_ess:.1%}"
        shift = f"The worst scalar is {self.shift:.3f} standard deviations off"
        return [weights, shift, f"Verdict: {self.verdict}. {self.advice}"]

    def __str__(self) -> str:
        return "\n".join([self.sites.to_string(float_format="{:.3g}".format), *self._findings()])

    def _repr_html_(self) -> str:
        table = self.sites.to_html(float_format="{:.3g}".format, max_rows=40)
        return f"{table}<p>{'<br>'.join(map(html.escape, self._findings()))}</p>"


@torch.no_grad()
def diagnose(
    model: Model,
    guide: EnsemblePatchGuide,
    data: Data = (),
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> Report:
    """Check a fitted guide, and warn if it is not to be trusted.

    A posterior guide is held against the model's density, if need be by running chains. For a plain
    one, this measures how much its draws differ on ``data``, and whether a small model's components
    lie where its mass is. Give the training data; only a lifted model with a plain guide may be
    given any rows.
    """
    fit = resolve(model, guide)
    if fit.components is None:
        raise TypeError(f"diagnose reads an EnsemblePatchGuide, not a {type(guide).__name__}.")
    if fit.posterior is not None:
        check = check_posterior(fit, fit.posterior, whole_data(fit, data, batch_size), num_samples)
        moments = {name: marginal.moments() for name, marginal in fit.posterior.marginals().items()}
        count = sum(mean.numel() for mean, _ in moments.values())
        report = Report(_spreads(moments), torch.nan, torch.nan, count, False, **vars(check))
    else:
        share, variation = _variation(
            fit, data, num_samples or max(guide.num_components, 50), batch_size, site
        )
        centres, mixtures = fit.components.centres(), fit.components.site_mixtures()
        moments = {k: mixtures[k].moments(centres[k]) for k in guide.components()}
        count = sum(mean.numel() for mean, _ in moments.values())
        # With plenty of data a true posterior also disagrees little, but it keeps its parameters.
        collapsed = share < _LEAST_DISAGREEMENT and variation < _LEAST_PARAMETER_SHARE * count
        fault = _CURE if collapsed else None
        if fault is None and lifted_in(model) is None:
            fault = misplaced(fit, fit.components, whole_data(fit, data, batch_size))
        resampled = fit.components.resampled
        otherwise = _NO_COLLAPSE + (_BOOTSTRAP if resampled and resampled.bootstrap else "")
        verdict: Verdict | None = "poor" if fault else None
        report = Report(
            _spreads(moments), share, variation, count, collapsed, verdict, fault or otherwise
        )
    if report.verdict not in (None, "good"):
        warnings.warn(report.advice, stacklevel=3)
    return report


def _spreads(moments: Mapping[str, tuple[Tensor, Tensor]]) -> "pandas.DataFrame":
    import pandas

    table = {}
    for name, (mean, variance) in moments.items():
        spread, size = variance.mean().sqrt(), (mean.square() + variance).mean().sqrt()
        table[name] = {
            "spread": float(spread),
            "size": float(size),
            "relative": float(spread / size),
        }
    return pandas.DataFrame.from_dict(table, orient="index").rename_axis("site")


def _variation(
    fit: Fit, data: Data, count: int, batch_size: int | None, site: str | None
) -> tuple[float, float]:
    """The disagreement's share of the uncertainty, and the effective number of parameters."""
    draws = Draws(fit, count, seed=shared_seed())
    disagreement = uncertainty = variation = 0.0
    num_rows = 0
    for batch in batches_for(fit, data, batch_size).epoch():
        scored: list[tuple[float, Tensor]] = []
        averager = Averager(-1)
        for weight, distribution, y, _ in draws.conditionals(batch.args, site):
            scored.append((weight, per_row(require_targets(y).log_prob(distribution))))
            averager.add(weight, distribution)
        prediction = averager.prediction()
        disagreement += float(prediction.disagreement.sum())
        uncertainty += float(prediction.uncertainty.sum())
        log_probs = torch.stack([log_prob for _, log_prob in scored]).cpu().double()
        weights = log_probs.new_tensor([weight for weight, _ in scored])
        variation += float((weights @ (log_probs - weights @ log_probs).square()).sum())
        num_rows += log_probs.shape[1]
    variation *= getattr(fit.model, "num_data", num_rows) / num_rows
    return disagreement / uncertainty if uncertainty else 0.0, variation
