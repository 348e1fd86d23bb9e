"""Run a lifted network on many draws, skipping the layers that they share."""

from typing import Any

import torch
from torch import Tensor, nn

from ..network import LiftedModel
from ..network._swap import call_with
from ._draws import Sample


class OutputShortcut:
    """Runs the backbone once a batch, if only the last layer varies between draws.

    That the layer really is last is seen on the first draw: the network returns its very output.
    """

    def __init__(self, model: LiftedModel, member: int | None) -> None:
        self.model, self.member = model, member
        self._tried = False
        self._known: tuple[nn.Module, tuple[Any, ...], torch.Size] | None = None

    def run(self, sample: Sample, x: Any) -> Any:
        if self._known is not None:
            layer, inputs, shape = self._known
            swaps = [(self.model._places[n][0], sample.values[n]) for n in self._own(layer)]
            output = call_with(layer, swaps, inputs, {})
            return self.model.likelihood.tensor_of(output.view(shape))
        missing = [name for name in self.model.site_names if name not in sample.values]
        if missing or len(sample.values) != len(self.model.site_names):
            odd = missing or [name for name in sample.values if name not in self.model.site_names]
            raise ValueError(
                f"The guide and the model disagree about the sites {odd[:4]}. "
                "Pass the model that the guide was made for."
            )
        values = {**sample.values, **sample.statistics}
        candidate = None if self._tried else self._only_varying_layer(sample)
        self._tried = True
        if candidate is None:
            return self.model._run(values, x)
        calls = []
        hook = candidate.register_forward_hook(lambda _, i, o: calls.append((i, o, o.clone())))
        try:
            output = self.model._run(values, x)
        finally:
            hook.remove()
        if len(calls) == 1 and isinstance(output, Tensor) and calls[0][0]:
            inputs, own, untouched = calls[0]
            same = output.data_ptr() == own.data_ptr() and output.numel() == own.numel()
            in_order = output is own or (output.is_contiguous() and own.is_contiguous())
            if same and in_order and torch.equal(own, untouched):
                self._known = (candidate, inputs, output.shape)
        return output

    def _own(self, layer: nn.Module) -> list[str]:
        return [n for n in self.model.site_names if self.model._weights[n].module is layer]

    def _only_varying_layer(self, sample: Sample) -> nn.Module | None:
        weights = [self.model._weights[name] for name in sample.varying]
        layers = {weight.module for weight in weights}
        if len(layers) != 1 or sample.statistics or any(len(w.aliases) > 1 for w in weights):
            return None
        layer = layers.pop()
        plain = type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
        return (
            layer if plain and not layer._forward_pre_hooks and not layer._forward_hooks else None
        )
