"""Measure BatchNorm's statistics again, for guides that were trained with one draw a step."""

from typing import Any

import torch

from .._data.batches import Batches, Shard, is_stream, open_batches
from .._data.processes import shared_seed
from ..guide import EnsemblePatchGuide
from ..network import LiftedModel
from ..network._calling import without_targets
from ..network._modes import module_mode


def refresh_statistics(
    model: LiftedModel, guide: EnsemblePatchGuide, data: Any, *, batch_size: int = 128
) -> None:
    """Give each component of a joint guide its own BatchNorm statistics, measured on ``data``.

    With one draw a step, each component trains under its own batch statistics, which shared
    running statistics do not match. ``fit`` does this by itself; call it after ``SVI``. Drawing
    per example, the default with BatchNorm, needs nothing. Further training drops the result.
    """
    if not needs_own_statistics(model, guide):
        raise ValueError(
            "Components have statistics of their own only in a lifted BatchNorm network whose "
            "guide has coupling='joint', per_example=False and more than one component."
        )
    streamed = is_stream(data)
    pairs = streamed or (isinstance(data, tuple) and len(data) > 1)
    arrange = without_targets(model, pairs)
    batches = open_batches(data, arrange, batch_size, training=True, fewest_rows=2)
    measure_statistics(model, guide, batches, shared_seed(Shard()))


def needs_own_statistics(model: Any, guide: Any) -> bool:
    return (
        isinstance(model, LiftedModel)
        and isinstance(guide, EnsemblePatchGuide)
        and any(layer.track_running_stats for layer in model._batch_norms)
        and not (model._has_own_sites or guide.per_example)
        and guide.coupling == "joint"
        and guide.num_components > 1
    )


def measure_statistics(
    model: LiftedModel, guide: EnsemblePatchGuide, batches: Batches, seed: int, limit: int = 32
) -> None:
    """Average the batch statistics of each component over at most ``limit`` batches."""
    place, layers = model._placement(), model._batch_norms
    tables = {
        name: torch.stack([model.net.get_buffer(name)] * guide.num_components)
        for name in model._statistics
    }
    momenta = [layer.momentum for layer in layers]
    seen = 0
    with torch.no_grad(), module_mode(model, training=False):
        try:
            for _, batch in zip(range(limit), batches.epoch(0, seed), strict=False):
                x = place(batch.args[0])
                seen += batch.size
                for layer in layers:
                    layer.training, layer.momentum = True, batch.size / seen
                for k in range(guide.num_components):
                    index = torch.full((1,), k, device=place.device)
                    own = {name: table[k] for name, table in tables.items()}
                    model._run({**guide._draw(index, noisy=False).values, **own}, x, track=True)
        finally:
            for layer, momentum in zip(layers, momenta, strict=True):
                layer.momentum = momentum
    guide._statistics = {name: t for name, t in tables.items() if t.is_floating_point()}
