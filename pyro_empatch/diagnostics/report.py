"""``diagnose``: have the components stayed apart, and is a posterior close to the truth?"""

import html
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .._core.distributions import per_row
from .._core.processes import shared_seed
from .._core.tensors import Data
from .._program.arguments import Model
from .._program.calling import lifted_in
from .._program.site import unflatten
from ..guide.components import Components
from ..prediction.averaging import Averager
from ..prediction.batches import batches_for, require_targets, whole_data
from ..prediction.draws import Draws
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..sampling.proposal import Proposal
from ..training.posterior import set_up
from .verdict import ERRORS, Check, Verdict, check_posterior, misplaced

if TYPE_CHECKING:
    import pandas

_MOST_ROWS = 40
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

    A guide that is held against the posterior has NaN for those two, and ``parameters`` instead,
    with a row for each scalar. Beside its ``mean`` and ``sd`` stand the ``posterior_mean`` and the
    ``posterior_sd``. ``centre`` is the mean's error in the latter, and ``width`` the ratio of the
    two deviations. ``shift`` is the mean gap between their quantiles, also in the posterior's
    deviations. ``sites`` has the worst of those three for each site.

    The ``verdict`` is ``"good"``, ``"resample"`` or ``"poor"``. It rests on the worst ``shift``,
    and on whether a posterior guide's fit ``converged``. ``doubtful`` has the shift of each site
    where it is too large. ``pareto_k`` and ``relative_ess`` describe the importance weights, and
    are NaN for a guide without a density. The verdict on a fixed σ is ``"poor"`` or None.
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
    parameters: "pandas.DataFrame | None" = None

    def _findings(self) -> list[str]:
        if self.pareto_k is None:
            return [
                f"Disagreement between draws: {self.disagreement:.2%} of predictive uncertainty",
                f"Effective parameters: {self.effective_parameters:.3g} of {self.num_scalars:,}",
                self.advice,
            ]
        weights = f"Pareto k̂ = {self.pareto_k:.2f}, relative ESS = {self.relative_ess:.1%}"
        shift = f"The worst scalar is {self.shift:.3f} standard deviations off"
        verdict = f"Verdict: {self.verdict}. {self.advice}"
        return [shift, verdict] if math.isnan(self.pareto_k) else [weights, shift, verdict]

    def _table(self) -> "pandas.DataFrame":
        """Every scalar if they are few, and otherwise the sites."""
        is_short = self.parameters is not None and len(self.parameters) <= _MOST_ROWS
        return self.parameters if is_short else self.sites

    def __str__(self) -> str:
        return "\n".join([self._table().to_string(float_format="{:.3g}".format), *self._findings()])

    def _repr_html_(self) -> str:
        table = self._table().to_html(float_format="{:.3g}".format, max_rows=_MOST_ROWS)
        return f"{table}<p>{'<br>'.join(map(html.escape, self._findings()))}</p>"


@torch.no_grad()
def diagnose(
    model: Model,
    guide: Source,
    data: Data = (),
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> Report:
    """Say how far a fitted guide is from the posterior, and warn if it is not to be trusted.

    A posterior guide, or any continuous guide of Pyro's or your own, is held against the model's
    density, if need be by running chains. For our mixture with a fixed σ, this measures how much
    its draws differ on ``data``, and whether a small model's components lie where its mass is.
    Give the training data; only a lifted model with a fixed σ may be given any rows.

    :param num_samples: the guide's draws; 8,000 by default where it is held against the density.
    """
    fit = resolve(model, guide)
    if fit.components is not None and fit.guide.prototype_trace is None:
        set_up(fit, data, batch_size)
    if fit.components is None or fit.posterior is not None:
        report = report_on(
            check_posterior(Proposal(fit, whole_data(fit, data, batch_size)), num_samples)
        )
    else:
        report = _report_on_collapse(fit, fit.components, data, num_samples, batch_size, site)
    if report.verdict not in (None, "good"):
        warnings.warn(report.advice, stacklevel=3)
    return report


def report_on(check: Check) -> Report:
    """The report on a guide that has been held against the posterior."""
    import pandas

    labels = [
        name + (str(list(index)) if index else "")
        for name, shape in check.shapes.items()
        for index in np.ndindex(shape)
    ]
    parameters = pandas.DataFrame(check.errors.T.numpy(), labels, ERRORS).rename_axis("parameter")
    by_site = {
        k: part.reshape(len(ERRORS), -1)
        for k, part in unflatten(check.errors, check.shapes).items()
    }
    sites = _spreads({name: (mean, sd.square()) for name, (mean, sd, *_) in by_site.items()})
    for name, (*_, centre, width, shift) in by_site.items():
        worst = centre[centre.abs().argmax()], width[width.log().abs().argmax()], shift.max()
        sites.loc[name, list(ERRORS[-3:])] = [float(value) for value in worst]
    return Report(
        sites,
        disagreement=math.nan,
        effective_parameters=math.nan,
        num_scalars=len(labels),
        collapsed=False,
        verdict=check.verdict,
        advice=check.advice,
        converged=check.converged,
        pareto_k=check.pareto_k,
        relative_ess=check.relative_ess,
        shift=float(check.errors[-1].max()),
        doubtful=check.doubtful,
        parameters=parameters,
    )


def _report_on_collapse(
    fit: Fit,
    components: Components,
    data: Data,
    count: int | None,
    batch_size: int | None,
    site: str | None,
) -> Report:
    count = count or max(components.mixture.num_components, 50)
    share, variation = _variation(fit, data, count, batch_size, site)
    centres, mixtures = components.centres(), components.site_mixtures()
    moments = {name: mixtures[name].moments(centres[name]) for name in fit.guide.components()}
    scalars = sum(mean.numel() for mean, _ in moments.values())
    # With plenty of data a true posterior also disagrees little, but it keeps its parameters.
    collapsed = share < _LEAST_DISAGREEMENT and variation < _LEAST_PARAMETER_SHARE * scalars
    fault = _CURE if collapsed else None
    if fault is None and lifted_in(fit.model) is None:
        fault = misplaced(fit, components, whole_data(fit, data, batch_size))
    resampled = components.resampled
    advice = fault or _NO_COLLAPSE + (_BOOTSTRAP if resampled and resampled.bootstrap else "")
    verdict: Verdict | None = "poor" if fault else None
    return Report(_spreads(moments), share, variation, scalars, collapsed, verdict, advice)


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
