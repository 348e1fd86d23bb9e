"""Running statistics that fit the weights: BatchNorm's own, and each component's."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import torch
from pyro import poutine
from torch import nn

from .._core.batches import Arguments, Batch, Batches, is_stream, open_batches
from .._core.foreign import TrackingNorm
from .._core.processes import shared_seed
from .._core.tensors import Data, Nest
from .._program.calling import placed, without_targets
from .._program.direct import program_of
from ..guide.guide import EnsemblePatchGuide
from ..guide.statements import GivenComponents
from ..network.layers import batch_norms, has_own_sites, module_mode, remeasure
from ..network.lifted import LiftedModel
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .policy import is_reducible
from .tracing import skips_pyro

NORM_BATCHES = 16
"""As many batches as BatchNorm's usual momentum remembers."""
_COMPONENT_BATCHES = 32


def tracking_norms(module: nn.Module | None) -> list[TrackingNorm]:
    """The layers that are gathering running statistics."""
    layers = () if module is None else module.modules()
    return [
        m for m in layers if isinstance(m, TrackingNorm) and m.track_running_stats and m.training
    ]


def measure_norms(fit: Fit, layers: Sequence[TrackingNorm], batches: Iterable[Batch]) -> None:
    """Give the ``layers`` the statistics of these training batches, under draws as in training."""
    program = program_of(fit.model, fit.record)

    @torch.enable_grad()  # Only a pass that could train moves the statistics.
    def through_pyro(args: Arguments) -> None:
        program.loss(fit.guide, args, num_rows=1)

    @torch.no_grad()
    def directly(args: Arguments) -> None:
        assert fit.lifted is not None and fit.components is not None
        (x, y), runner = args, fit.lifted.bind()
        draw = fit.components.draw(fit.components.pick(), noise="real")
        by_row = replace(draw, by_row=bool(fit.components.per_example)).for_rows(runner, x, y)
        rows = None if by_row is None else dict.fromkeys(draw.slots, by_row)
        runner({**draw.values, **runner.buffers()}, fit.lifted.likelihood.inputs(x, y), rows)

    run = directly if is_reducible(fit) and skips_pyro(program, fit.guide) else through_pyro
    passes = ((batch.size, partial(run, placed(fit.model, batch.args))) for batch in batches)
    with module_mode(fit.module, training=True):
        for layer in set(tracking_norms(fit.module)) - set(layers):
            layer.training = False
        remeasure(layers, passes)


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
    if fit.lifted is None or fit.components is None or fit.components.per_example:
        return False
    net, components = fit.lifted.net, fit.components
    joint = components.coupling == "joint" and components.mixture.num_components > 1
    tracks = any(layer.track_running_stats for layer in batch_norms(net))
    return joint and components.has_fixed_scale and tracks and not has_own_sites(net)


def measure_statistics(
    model: LiftedModel,
    guide: EnsemblePatchGuide,
    batches: Batches,
    seed: int,
    frozen: Collection[nn.Module] = (),
) -> dict[str, torch.Tensor]:
    """Average each component's batch statistics, but in the ``frozen`` layers, and keep them."""
    runner, state = model.bind(), guide.state
    place, components = runner.placement, state.components
    tables = {name: torch.stack([t] * guide.num_components) for name, t in runner.buffers().items()}

    direct = skips_pyro(program_of(model), guide)

    def run_each(x: Nest) -> None:
        for k in range(guide.num_components):
            index = torch.full((1,), k, device=place.device)
            statistics = {name: table[k] for name, table in tables.items()}
            if not direct:
                with poutine.block():
                    drawn = poutine.trace(
                        GivenComponents(components, "none", index, statistics)(guide)
                    )
                    poutine.replay(model, drawn.get_trace(x))(x)
            else:
                runner({**components.draw(index, noise="none").values, **statistics}, x)

    some = islice(batches.epoch(0, seed), _COMPONENT_BATCHES)
    with torch.no_grad(), module_mode(model, training=False):
        remeasure(
            [layer for layer in runner.batch_norms if layer not in frozen],
            ((batch.size, partial(run_each, place(batch.args[0]))) for batch in some),
        )
    tables = {name: table for name, table in tables.items() if table.is_floating_point()}
    state.keep_statistics(guide, tables)
    return tables
