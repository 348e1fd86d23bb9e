"""The mixture's mean network, for those who cannot afford a pass for each draw."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import torch

from .._core.batches import Batches
from .._core.processes import GLOBAL_STATE
from .._core.tensors import Data
from ..guide.guide import EnsemblePatchGuide
from ..laplace.measuring import for_mean_network
from ..network.layers import copy_of, module_mode, remeasure
from ..network.lifted import LiftedModel
from ..prediction.batches import batches_for
from ..prediction.calibration import Calibrator
from ..prediction.fit import Fit, Source
from ..prediction.kinds import resolve
from ..training.holdout import active_heads

_NORM_BATCHES = 32
_WORST_GAP, _WORST_EXCESS = 0.3, 0.1
"""The mean is refused if its error is larger by this share, and its NLL by so many nats."""


@torch.no_grad()
def one_pass(
    model: LiftedModel, guide: Source, data: Data, *, batch_size: int | None = None
) -> tuple[LiftedModel, EnsemblePatchGuide]:
    """A new model and guide, which predict with one pass of the network at the mixture's mean.

    Held-out ``data`` set its temperature. They also give BatchNorm statistics without the draws'
    noise, which are kept if they predict better. Its ``disagreement`` is zero, but for the widening
    of a regression's bands, which it keeps along with the ``unfamiliarity``.
    """
    fit = resolve(model, guide)
    fit.require_direct("one_pass")
    if fit.components is None or fit.lifted is None:
        raise TypeError("one_pass needs an EnsemblePatchGuide.")
    if isinstance(data, Iterator):
        raise ValueError("data is read many times. Pass a DataLoader or a list of batches.")
    batches, means = batches_for(fit, data, batch_size), fit.guide.mean()
    with GLOBAL_STATE:
        single = copy_of(fit.lifted)
    runner, single.posthoc = single.bind(follow=True), None
    own = {name: tensor.clone() for name, tensor in runner.held().items()}
    single.prior.keep_centres(runner)
    runner.hold(means)
    single.site_map.factors = {}
    single.likelihood.reset_temperature()
    point = resolve(single, EnsemblePatchGuide.map(single))
    single.posthoc = for_mean_network(fit, own, point, None)
    sites = active_heads(fit, batches)
    _calibrate(point, single, [site for site in sites if point.heads[site].tempers], batches)
    single.posthoc = for_mean_network(fit, own, point, batches)
    for site in sites:
        alone, mixed = (
            Calibrator(f, batches, None, site).score(tempered=True) for f in (point, fit)
        )
        if alone.gap_to(mixed) > _WORST_GAP and alone.nll - mixed.nll > _WORST_EXCESS:
            raise ValueError(
                f"The components' mean is a poor network: its NLL is {alone.nll:.3g}, against "
                f"their mixture's {mixed.nll:.3g}. Take one of them instead, with sample_network."
            )
    point.mark_fitted()
    return single, point.guide


def _calibrate(point: Fit, model: LiftedModel, sites: Sequence[str], batches: Batches) -> None:
    """Set each head's temperature, under whichever BatchNorm statistics predict better."""
    calibrators, runner = [Calibrator(point, batches, 1, site) for site in sites], model.bind()

    def best_nll() -> float:
        return sum(calibrator.best_temperature()[1] for calibrator in calibrators)

    if runner.batch_norms and calibrators:
        before, kept = best_nll(), {name: t.clone() for name, t in runner.buffers().items()}
        _measure_statistics(model, batches)
        if not best_nll() < before:
            runner.hold(kept)
    for calibrator in calibrators:
        calibrator.calibrate()


def _measure_statistics(model: LiftedModel, batches: Batches) -> None:
    runner = model.bind()
    passes = (
        (batch.size, partial(runner, runner.buffers(), runner.placement(batch.args[0])))
        for batch in islice(batches.epoch(), _NORM_BATCHES)
    )
    with module_mode(model, training=False):
        remeasure(runner.batch_norms, passes)
