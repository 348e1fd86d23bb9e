"""Train the output layer in standard units, whatever units a regression's targets have.

Outside ``Units.standard`` every weight is in the targets' own units, so nothing else knows of this.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.batches import Batches, first_rows
from .._core.foreign import parameter_table
from .._core.processes import Shard, all_gather, randomness_kept
from ..network.gains import DENSE_LAYERS
from ..network.likelihoods import Heteroscedastic, Regression
from ..prediction.batches import require_targets
from ..prediction.draws import Draws
from ..prediction.fit import Fit
from .holdout import active_heads
from .origin import adopt_origin

_ROWS = 1024
_NEAR, _FAR = 3, 15
"""Targets within the first factor of standard units are left alone. Beyond the second, none is."""


@dataclass
class Units:
    """The output layer ``name`` gives ``shift + stretch · z``, where z is standardised.

    The stretch is a power of two, so converting its weights loses nothing.
    """

    fit: Fit
    name: str
    stretch: Tensor
    shift: Tensor

    @contextmanager
    def standard(self) -> Iterator[None]:
        """Inside, the layer's weights are those for z, and a hook makes up the difference.

        A ``state_dict`` still has them in the targets' units, so that it opens anywhere.
        """
        assert self.fit.lifted is not None
        owners = self.fit.lifted, self.fit.guide, self.fit.lifted.net.get_submodule(self.name)
        self.convert(1 / self.stretch, -self.shift / self.stretch)
        try:
            with self.hooked(), ExitStack() as hooks:
                for owner in owners:  # Torch marks its hook, which a method does not allow.
                    hooks.enter_context(owner.register_state_dict_post_hook(partial(self._saved)))
                yield
        finally:
            self.convert(self.stretch, self.shift)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        assert self.fit.lifted is not None
        layer = self.fit.lifted.net.get_submodule(self.name)
        shape = (-1, *[1] * len(getattr(layer, "kernel_size", ())))

        def in_own_units(_: nn.Module, __: object, z: Tensor) -> Tensor:
            if self.stretch.device != z.device:
                self.stretch, self.shift = self.stretch.to(z.device), self.shift.to(z.device)
            return z * self.stretch.view(shape) + self.shift.view(shape)

        with layer.register_forward_hook(in_own_units):
            yield

    @torch.no_grad()
    def convert(self, stretch: Tensor, shift: Tensor) -> None:
        """Stretch and shift the layer's output, in its weights and in their priors' centres."""
        for tensor, dims in self._tensors():
            tensor.copy_(_converted(tensor, dims, stretch, shift))

    def _saved(self, _: nn.Module, state: dict[str, Tensor], *__: object) -> None:
        dims = {tensor.data_ptr(): dims for tensor, dims in self._tensors()}
        for key, value in state.items():
            if isinstance(value, Tensor) and value.data_ptr() in dims:
                state[key] = _converted(value, dims[value.data_ptr()], self.stretch, self.shift)

    def _tensors(self) -> Iterator[tuple[Tensor, int]]:
        """The layer's trained weights and their centres, with the dimensions of one of them."""
        assert self.fit.lifted is not None and self.fit.components is not None
        runner, prior = self.fit.lifted.bind(), self.fit.lifted.prior
        prior.keep_centres(runner)
        for key, parameter in runner.modules[self.name].named_parameters(recurse=False):
            name = f"{self.name}.{key}".lstrip(".")
            centres = [prior.centre_of(name, runner)] if name in prior.centred else []
            for tensor in (self.fit.components.learned().get(name, parameter), *centres):
                yield tensor, parameter.dim()


def _converted(weight: Tensor, dims: int, stretch: Tensor, shift: Tensor) -> Tensor:
    """A matrix, or with one of the ``dims`` a bias, for outputs that are stretched and shifted."""
    stretched = weight * stretch.to(weight.device).view(-1, *[1] * (dims - 1))
    return (stretched + shift.to(weight.device) if dims == 1 else stretched).to(weight.dtype)


@dataclass
class Measured:
    """A head's ``units``, and the network's errors as it is, and if it gave standard units.

    Where no layer can take up the ``stretch`` and the ``shift``, the likelihood does.
    """

    units: Units | None
    head: Regression
    stretch: Tensor
    shift: Tensor
    error: Tensor
    standard_error: Tensor

    def adopt(self) -> None:
        """Start the noise, and read the network as giving standard units if it fits better so."""
        untrained = self.standard_error.log().sum() < self.error.log().sum()
        if untrained and self.units is not None:
            self.units.convert(self.stretch, self.shift)
        elif untrained:
            self.head.stretch, self.head.shift = self.stretch, self.shift
        self.head.start_noise(self.standard_error if untrained else self.error)


@contextmanager
def in_standard_units(layers: Sequence[Units]) -> Iterator[None]:
    with ExitStack() as stack:
        for units in layers:
            stack.enter_context(units.standard())
        yield


def adopt_units(fit: Fit, batches: Batches, shard: Shard) -> list[Units]:
    """Start each regression's noise in its targets' units, and return the layers that take them."""
    heads = _measure_units(fit, batches, shard) if fit.lifted is not None else []
    for measured in heads:
        measured.adopt()
    return [measured.units for measured in heads if measured.units is not None]


@torch.no_grad()
def _measure_units(fit: Fit, batches: Batches, shard: Shard) -> list[Measured]:
    """The units of each regression whose targets are not near standard."""
    likelihoods = fit.heads
    if not any(head.tempers == "scale" for head in likelihoods.values()):
        return []
    measurements: list[Measured] = []
    with randomness_kept(batches.generator, seed=0):
        rows = first_rows([batches.first()] if batches.is_one_shot else batches.epoch(), _ROWS)
        adopt_origin(fit, rows, shard)
        regressions = [s for s in active_heads(fit, rows) if likelihoods[s].tempers == "scale"]
        for site in regressions:
            head, (loc, scale, y) = likelihoods[site], _predicted(fit, rows, site)
            far, measured = len(y) >= 8 and _is_far(loc, scale, y), None
            if isinstance(head, Regression):
                measured = _for_head(fit, rows, site, head, loc, y) if head.shift is None else None
                if measured is None and far and head.shift is None:
                    stretch = _root_mean_square(y - (shift := y.nanmean(0).nan_to_num()))
                    errors = (
                        _root_mean_square(y - guess) for guess in (loc, shift + stretch * loc)
                    )
                    measured = Measured(None, head, stretch, shift, *errors)
                if (agreed := _agreed(fit, head, measured, shard)) is not None:
                    measurements.append(agreed)
            elif far:
                warnings.warn(
                    f"The targets, which lie from {y.nan_to_num(torch.inf).min():.3g} to "
                    f"{y.nan_to_num(-torch.inf).max():.3g}, are far from the scale of the "
                    "network's outputs and of your likelihood's noise. Standardise them.",
                    stacklevel=2,
                )
    return measurements


def _agreed(fit: Fit, head: Regression, measured: Measured | None, shard: Shard) -> Measured | None:
    """What the first process measured."""
    sent = None
    if measured is not None:
        parts = measured.stretch, measured.shift, measured.error, measured.standard_error
        sent = measured.units and measured.units.name, [part.cpu() for part in parts]
    if (first := all_gather(sent, shard)[0]) is None:
        return None
    stretch, shift, *errors = (tensor.to(head.temperature.device) for tensor in first[1])
    units = Units(fit, first[0], stretch, shift) if isinstance(first[0], str) else None
    return Measured(units, head, stretch, shift, *errors)


def typical_scales(fit: Fit, rows: Batches, site: str) -> Tensor:
    """The geometric mean of each output's noise scale in a regression."""
    with torch.no_grad(), randomness_kept(rows.generator, seed=0):
        return _predicted(fit, rows, site)[1].log().mean(0).cpu().double().exp()


def _predicted(fit: Fit, rows: Batches, site: str) -> tuple[Tensor, Tensor, Tensor]:
    """One draw's locations and scales, and the targets or NaN, each as [values, outputs].

    They count from any origin of the likelihood.
    """
    draws, head = Draws(fit, 1), fit.heads[site]

    def columns(distribution: Distribution, y: Tensor) -> Tensor:
        scale = vars(distribution).get("scale", distribution.stddev)
        parts = torch.stack(torch.broadcast_tensors(distribution.mean, scale, y))
        axis = head.output_axis(y.shape)
        return (parts[..., None] if axis is None else parts.movedim(axis + 1, -1)).flatten(1, -2)

    firsts = (next(draws.conditionals(batch.args, site)) for batch in rows.epoch())
    parts = [columns(c.distribution, require_targets(c.targets).marked()) for c in firsts]
    loc, scale, y = torch.cat(parts, 1)
    if head.origin is None:
        return loc, scale, y
    origin = head.origin.double().sum(0)
    return (loc - origin).to(head.origin), scale.to(head.origin), (y - origin).to(head.origin)


def _for_head(
    fit: Fit, rows: Batches, site: str, head: Regression, loc: Tensor, y: Tensor
) -> Measured | None:
    """A head's units, or None unless its locations are the plain output of a trained layer."""
    assert fit.lifted is not None
    runner, centre = fit.lifted.bind(), y.nanmean(0).nan_to_num()
    spread = _root_mean_square(y - centre)
    if ((spread.log().abs() < math.log(_NEAR)) & (centre.abs() < _NEAR)).all():
        return None
    for name in runner.site_map.output_layers:
        layer = runner.modules[name]
        if not _can_convert(fit, name, layer):
            continue
        means = len(layer.weight) // (2 if isinstance(head, Heteroscedastic) else 1)
        shift = torch.zeros_like(centre) if layer.bias is None else centre
        stretch = _root_mean_square(y - shift).log2().round().exp2()
        if len(shift) not in (1, means):
            continue
        rest = shift.new_zeros(len(layer.weight) - means)
        whole = torch.cat([stretch.expand(means), rest + 1]), torch.cat([shift.expand(means), rest])
        with (units := Units(fit, name, *whole)).hooked():
            moved = _predicted(fit, rows, site)[0]
        if ((moved - (shift + stretch * loc)).abs() <= 0.01 * stretch + 1e-5 * moved.abs()).all():
            return Measured(
                units, head, *whole, _root_mean_square(y - loc), _root_mean_square(y - moved)
            )
    return None


def _can_convert(fit: Fit, name: str, layer: nn.Module) -> bool:
    """Whether its weights are plain and untied, are being trained, and have the usual prior."""
    assert fit.lifted is not None
    if fit.components is None or not isinstance(layer, DENSE_LAYERS):
        return False
    weights = {
        f"{name}.{k}".lstrip("."): p for k, p in parameter_table(layer).items() if p is not None
    }
    uses = sum(p is layer.weight for m in fit.lifted.net.modules() for p in m.parameters(False))
    trained = all(key in fit.components.keys or p.requires_grad for key, p in weights.items())
    return uses == 1 and trained and not weights.keys() & fit.lifted.prior.custom.keys()


def _root_mean_square(values: Tensor) -> Tensor:
    """Each column's root mean square, or 1 where that would be 0 or unknown."""
    size = values.square().nanmean(0).sqrt()
    return size.where(size > 0, 1)


def _is_far(loc: Tensor, scale: Tensor, y: Tensor) -> bool:
    """Whether the targets are further off than the noise and the output layer can travel."""
    off = ((y - loc) / scale).square().nanmean(0).sqrt()
    spread = ((y - y.nanmean(0)) / scale).square().nanmean(0).sqrt()
    return bool((off > _FAR).any() or ((spread > 0) & (spread < 1 / _FAR**1.5)).any())
