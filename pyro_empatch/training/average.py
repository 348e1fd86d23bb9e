"""Averages and snapshots of the weights, and BatchNorm statistics that fit them."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._core.batches import Batches, is_stream, open_batches
from .._core.foreign import TrackingNorm, copy_with_guides
from .._core.processes import shared_seed
from .._core.tensors import Data
from .._program.calling import Model, placement_of, with_targets, without_targets
from .._program.program import program_of
from ..guide.guide import EnsemblePatchGuide
from ..guide.statements import Planned
from ..network.layers import batch_norms, has_own_sites, module_mode, remeasure
from ..network.lifted import LiftedModel
from ..network.store import unique_name
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
from .objective import skips_pyro
from .options import Epoch

NORM_BATCHES = 16
"""As many batches as BatchNorm's usual momentum remembers."""
_EVERY = 4
_COMPONENT_BATCHES = 32


def _lerp(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    torch.optim.swa_utils.get_ema_multi_avg_fn(1 - share)(tensors, ends, 0)


class Average:
    """A running average of every fourth step, in which step t counts as t².

    Seven eighths of it are the second half's, however long the run. ``values`` are one copy of the
    parameters, in at least single precision.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._live, self.steps = [each.detach() for each in parameters], 0
        self.values = [
            each.to(torch.promote_types(each.dtype, torch.float32), copy=True)
            for each in self._live
        ]

    @property
    def has_begun(self) -> bool:
        return self.steps >= _EVERY

    def step(self) -> None:
        self.steps += 1
        if self.steps % _EVERY == 0:
            live = [each.to(mean.dtype) for each, mean in zip(self._live, self.values, strict=True)]
            _lerp(self.values, live, 3 / (self.steps // _EVERY + 2))

    def blend(self, share: float) -> None:
        """Move the parameters this ``share`` of the way to their average."""
        if self.has_begun and share:
            ends = [mean.to(each.dtype) for each, mean in zip(self._live, self.values, strict=True)]
            _lerp(self._live, ends, share)


def tracking_norms(module: nn.Module | None) -> list[TrackingNorm]:
    """The layers that are gathering running statistics."""
    layers = () if module is None else module.modules()
    return [
        m for m in layers if isinstance(m, TrackingNorm) and m.track_running_stats and m.training
    ]


@contextmanager
def averaging(
    model: Model, guide: Model, data: Data = None, *, batch_size: int = 128
) -> Iterator[None]:
    """Average the weights over the steps inside the block, and end it with that average.

    It serves ``SVI`` and any loop with a torch optimiser, at a constant rate. A lifted network is
    then given the fitted mean, as after ``fit``.

    :param data: training rows, as for ``fit``, on which BatchNorm's statistics are measured again.
    """
    fit = resolve(model, guide, to_change=True)
    if fit.module is None:
        raise TypeError("averaging needs a model that is lifted or is an nn.Module.")
    layers, batches = tracking_norms(fit.module), None
    if layers:
        if data is None:
            raise ValueError(
                "The network has running statistics, which the averaged weights will not fit. "
                "Pass the training rows: averaging(model, guide, (x, y))."
            )
        arrange = with_targets(fit.lifted or model, fit.columns)
        batches = open_batches(data, arrange, batch_size, training=True, fewest_rows=2)
    averages: dict[Tensor, Average] = {}
    learned = cache(fit.learned)  # Pyro's guides have no parameters before their first step.

    def after_step(optimizer: Optimizer, *_: object) -> None:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if parameter in learned():
                if parameter not in averages:
                    averages[parameter] = Average([parameter])
                averages[parameter].step()

    with register_optimizer_step_post_hook(after_step):
        yield
    for average in averages.values():
        average.blend(1.0)
    if batches is not None and averages:
        place = placement_of(fit.module)
        some = islice(batches.epoch(0, shared_seed()), NORM_BATCHES)
        run = partial(fit.program().loss, guide, num_rows=1)
        with torch.enable_grad():  # Only a pass that could train moves the statistics.
            remeasure(layers, ((batch.size, partial(run, place(batch.args))) for batch in some))
    fit.write_mean()
    fit.mark_fitted()


class Snapshots:
    """A callback that copies the model and guide after every ``every``-th epoch.

    The first ``after`` epochs are left out. Train at a constant rate (``scheduler=None``), and
    pass ``snapshots.fits`` to ``gather``. The copies live in memory, not in a checkpoint.
    """

    def __init__(self, every: int = 1, *, after: int = 0) -> None:
        if every < 1:
            raise ValueError(f"every must be at least 1, not {every!r}.")
        self.every, self.after = every, after
        self.fits: list[tuple[Model, Model]] = []

    def __call__(self, epoch: Epoch) -> None:
        done = epoch.number + 1 - self.after
        if done > 0 and done % self.every == 0:
            self.fits.append(copy_with_guides((epoch.model, epoch.guide), {}, unique_name))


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
    runner, state = model.bind(), guide.state
    place, components = runner.placement, state.components
    tables = {name: torch.stack([t] * guide.num_components) for name, t in runner.buffers().items()}

    direct = skips_pyro(program_of(model), guide)

    def run_each(x: Data) -> None:
        for k in range(guide.num_components):
            index = torch.full((1,), k, device=place.device)
            statistics = {name: table[k] for name, table in tables.items()}
            if not direct:
                with poutine.block():
                    drawn = poutine.trace(Planned(components, "none", index, statistics)(guide))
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
    state.keep_statistics(guide, tables, components.learned())
    return tables
