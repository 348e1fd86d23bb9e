"""``diagnose``: have the components stayed apart?"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._data import Arguments, Data, shared_seed
from .._fits import Draws, Plan, batches_for, require_targets, resolve
from .._guide import EnsemblePatchGuide
from .._model import Model
from .._predictive import average, per_row

if TYPE_CHECKING:
    import pandas

_LEAST_DISAGREEMENT = 0.01
_LEAST_PARAMETER_SHARE = 0.25

_CURE = (
    "The components have collapsed onto one point, so this guide reports almost no uncertainty "
    "about its latents. Use coupling='joint' with fit(..., bootstrap=True, anchor=True); for a "
    "deep network, a larger init_spread or a lower patch_lr also keeps them apart."
)


@dataclass(frozen=True)
class Report:
    """What ``diagnose`` returns.

    ``sites`` has each site's ``spread`` (the root mean square standard deviation of its scalars),
    its ``size`` (their root mean square) and the ratio, ``relative``. ``disagreement`` is the
    share of predictive uncertainty that comes from differences between draws.
    ``effective_parameters`` sums each row's variance of log-likelihood over the draws, as WAIC
    does; a posterior that the data determine has about as many as it has scalars.
    """

    sites: "pandas.DataFrame"
    disagreement: float
    effective_parameters: float
    num_scalars: int
    collapsed: bool

    def __str__(self) -> str:
        return "\n".join(
            [
                self.sites.to_string(float_format="{:.3g}".format),
                f"Disagreement between draws: {self.disagreement:.2%} of predictive uncertainty",
                f"Effective parameters: {self.effective_parameters:.3g} of {self.num_scalars:,}",
                _CURE if self.collapsed else "No collapse found. That does not prove calibration.",
            ]
        )


@torch.no_grad()
def diagnose(
    model: Model,
    guide: EnsemblePatchGuide,
    data: Data,
    *,
    num_samples: int | None = None,
    batch_size: int | None = None,
    site: str | None = None,
) -> Report:
    """Measure how much a fitted guide's draws differ on ``data``, and warn if they hardly do.

    Give a hand-written model its training data; a lifted one may be given any rows.
    """
    import pandas

    fit = resolve(model, guide)
    if fit.components is None:
        raise TypeError(f"diagnose reads an EnsemblePatchGuide, not a {type(guide).__name__}.")
    draws = Draws(fit, num_samples or max(guide.num_components, 50), Plan(shared_seed()))
    disagreement = uncertainty = variation = 0.0
    num_rows = 0
    for batch in batches_for(fit, data, batch_size).epoch():
        scored: list[tuple[float, Tensor]] = []
        prediction = average(_scoring(draws, batch.args, site, scored), -1)
        disagreement += float(prediction.disagreement.sum())
        uncertainty += float(prediction.uncertainty.sum())
        log_probs = torch.stack([log_prob for _, log_prob in scored]).cpu().double()
        weights = log_probs.new_tensor([weight for weight, _ in scored])
        variation += float((weights @ (log_probs - weights @ log_probs).square()).sum())
        num_rows += log_probs.shape[1]
    variation *= getattr(model, "num_data", num_rows) / num_rows

    table = {}
    for name, means in guide.components().items():
        mean, variance = fit.components.mixture.moments(means.detach())
        spread, size = variance.mean().sqrt(), (mean.square() + variance).mean().sqrt()
        table[name] = {
            "spread": float(spread),
            "size": float(size),
            "relative": float(spread / size),
        }
    num_scalars = sum(means[0].numel() for means in guide.components().values())
    share = disagreement / uncertainty if uncertainty else 0.0
    # With plenty of data a true posterior also disagrees little, but it keeps its parameters.
    collapsed = share < _LEAST_DISAGREEMENT and variation < _LEAST_PARAMETER_SHARE * num_scalars
    if collapsed:
        warnings.warn(_CURE, stacklevel=3)
    frame = pandas.DataFrame.from_dict(table, orient="index").rename_axis("site")
    return Report(frame, share, variation, num_scalars, collapsed)


def _scoring(
    draws: Draws, args: Arguments, site: str | None, scored: list[tuple[float, Tensor]]
) -> Iterator[tuple[float, Distribution]]:
    for sample, distribution, y in draws.distributions(args, site):
        scored.append((sample.weight, per_row(distribution.log_prob(require_targets(y)))))
        yield sample.weight, distribution
