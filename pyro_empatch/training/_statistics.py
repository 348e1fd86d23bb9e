"""Measure BatchNorm's statistics again, for guides that were trained with one draw a step."""

from collections.abc import Collection
from functools import partial
from itertools import islice

import torch
from pyro import poutine
from torch import nn

from .._data import Batches, Data, is_stream, open_batches, shared_seed
from .._fits import Fit, resolve
from .._guide import EnsemblePatchGuide, Planned, state_of
from .._model import LiftedModel, bind, without_targets
from .._network import batch_norms, has_own_sites, module_mode, remeasure
from ._direct import must_be_called

_BATCHES = 32


def refresh_statistics(
    model: LiftedModel, guide: EnsemblePatchGuide, data: Data, *, batch_size: int = 128
) -> None:
    """Give each component of a joint guide its own BatchNorm statistics, measured on ``data``.

    With one draw a step, each component trains under its own batch statistics, which shared
    running statistics do not match. ``fit`` does this by itself; call it after ``SVI``. Drawing
    per example, the default with BatchNorm, needs nothing. Further training drops the result.
    """
    if not needs_own_statistics(resolve(model, guide)):
        raise ValueError(
            "Components have statistics of their own only in a lifted BatchNorm network whose "
            "guide has coupling='joint', per_example=False and more than one component."
        )
    streamed = is_stream(data)
    pairs = streamed or (isinstance(data, tuple) and len(data) > 1)
    arrange = without_targets(model, pairs)
    batches = open_batches(data, arrange, batch_size, training=True, fewest_rows=2)
    measure_statistics(model, guide, batches, shared_seed())


def needs_own_statistics(fit: Fit) -> bool:
    if fit.lifted is None or fit.components is None or fit.components.per_example or fit.posterior:
        return False
    net, components = fit.lifted.net, fit.components
    joint = components.coupling == "joint" and components.mixture.num_components > 1
    return joint and any(n.track_running_stats for n in batch_norms(net)) and not has_own_sites(net)


def measure_statistics(
    model: LiftedModel,
    guide: EnsemblePatchGuide,
    batches: Batches,
    seed: int,
    frozen: Collection[nn.Module] = (),
) -> dict[str, torch.Tensor]:
    """Average each component's batch statistics, but in the ``frozen`` layers, and keep them."""
    runner, state = bind(model), state_of(guide)
    place, components = runner.placement, state.components
    tables = {name: torch.stack([t] * guide.num_components) for name, t in runner.buffers().items()}

    def run_each(x: Data) -> None:
        for k in range(guide.num_components):
            index = torch.full((1,), k, device=place.device)
            own = {name: table[k] for name, table in tables.items()}
            if must_be_called(model, guide):
                with poutine.block():
                    drawn = poutine.trace(Planned(components, "none", index, own)(guide))
                    poutine.replay(model, drawn.get_trace(x))(x)
            else:
                runner({**components.draw(index, noise="none").values, **own}, x)

    some = islice(batches.epoch(0, seed), _BATCHES)
    with torch.no_grad(), module_mode(model, training=False):
        remeasure(
            [layer for layer in runner.batch_norms if layer not in frozen],
            ((batch.size, partial(run_each, place(batch.args[0]))) for batch in some),
        )
    tables = {name: table for name, table in tables.items() if table.is_floating_point()}
    state.keep_statistics(guide, tables, components.learned())
    return tables
