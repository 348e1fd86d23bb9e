"""The mixture's mean network, for those who cannot afford a pass for each draw."""

import copy
from collections.abc import Iterator
from functools import partial
from itertools import islice

import torch

from .._core.batches import Batches
from .._core.processes import GLOBAL_STATE
from .._core.tensors import Data
from .._program.linearised import LinearisedProgram
from ..guide.guide import EnsemblePatchGuide
from ..network.doubt import stamp_of
from ..network.layers import copy_of, module_mode, remeasure
from ..network.lifted import LiftedModel
from ..prediction.batches import batches_for
from ..prediction.calibration import Calibrator
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from ..training.doubt.measuring import MOST_HELD
from ..training.doubt.passes import rank_reference
from ..training.holdout import active_heads

_BATCHES, _WORST_GAP = 32, 0.3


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
    network, runner = single.site_map, single.bind(follow=True)
    doubt, single.doubt = copy.deepcopy(fit.doubt(unfamiliarity=True)), None
    anchor = {name: table[key].clone() for name, ((table, key), *_) in runner.places.items()}
    single.prior.keep_centres(runner)
    runner.hold(means)
    network.factors = {}
    for head in single.likelihood.heads().values():
        head.temperature = head.temperature.new_ones(())
    point = EnsemblePatchGuide.map(single)

    if doubt is not None and fit.is_retrofit:  # Its anchor is this very network.
        doubt.heads = {site: each for site, each in doubt.heads.items() if not each.classes}
        doubt.is_retrofit = doubt.is_linear = False
    if doubt is not None and doubt.heads:
        doubt.values = {} if fit.is_retrofit else anchor | doubt.values
        doubt.stamp, single.doubt = stamp_of(runner), doubt

    def cooled() -> dict[str, tuple[float, float]]:
        """For each head, the best temperature and the NLL there."""
        point_fit, heads = resolve(single, point), single.likelihood.heads()
        return {
            s: Calibrator(point_fit, batches, 1, s).best_temperature()
            for s in heads
            if heads[s].tempers
        }

    best = cooled()
    if runner.batch_norms and best:
        kept = {name: tensor.clone() for name, tensor in runner.buffers().items()}
        _measure_statistics(single, batches)
        fresh = cooled()
        if sum(nll for _, nll in fresh.values()) < sum(nll for _, nll in best.values()):
            best = fresh
        else:
            runner.hold(kept)
    for site, (temperature, _) in best.items():
        single.likelihood.heads()[site].temperature.fill_(temperature)
    if doubt is not None and not doubt.heads:  # Ranks among its own features need no other pass.
        doubt.values, doubt.stamp, doubt.caveat, single.doubt = {}, stamp_of(runner), None, doubt
        rank_reference(
            LinearisedProgram(single, resolve(single, point).record, doubt),
            batches.some(MOST_HELD),
            False,
        )
    for site in active_heads(fit, batches):
        pair = (Calibrator(each, batches, None, site) for each in (resolve(single, point), fit))
        alone, mixed = (each.score(tempered=True) for each in pair)
        if alone.gap_to(mixed) > _WORST_GAP and alone.nll - mixed.nll > 0.1:
            raise ValueError(
                f"The components' mean is a poor network: its NLL is {alone.nll:.3g}, against "
                f"their mixture's {mixed.nll:.3g}. Take one of them instead, with sample_network."
            )
    resolve(single, point).mark_fitted()
    return single, point


def _measure_statistics(model: LiftedModel, batches: Batches) -> None:
    runner = model.bind()
    passes = (
        (batch.size, partial(runner, runner.buffers(), runner.placement(batch.args[0])))
        for batch in islice(batches.epoch(), _BATCHES)
    )
    with module_mode(model, training=False):
        remeasure(runner.batch_norms, passes)
