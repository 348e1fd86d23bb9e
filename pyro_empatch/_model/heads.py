"""Likelihoods made of other things: several heads, or a loss."""

from collections.abc import Callable, Mapping
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._data import Data, count_rows, tensors_in
from .._predictive import Targets, Weighted, per_row, split_weights
from .likelihood import Likelihood, Part


class Heads(Likelihood):
    """One likelihood, and one observed site, for each named or numbered output of a network."""

    def __init__(self, heads: Mapping[str | int, tuple[Likelihood, float]]) -> None:
        super().__init__()
        self.each = nn.ModuleList(head for head, _ in heads.values())
        self._shares = {key: share for key, (_, share) in heads.items()}
        self.name = ", ".join(f"{key}: {head.name}" for key, (head, _) in heads.items())

    def heads(self) -> dict[str, Likelihood]:
        return dict(zip(map(str, self._shares), self.each, strict=True))  # type: ignore[arg-type]

    def tensor_of(self, output: Data) -> Data:
        return output

    def parts(self, output: Data, y: Data) -> dict[str, Part]:
        """Targets that are one array serve every head. A head may be absent in evaluation."""
        y, weights = (y.targets, y.weights) if isinstance(y, Weighted) else (y, None)
        if isinstance(y, Mapping) and (odd := y.keys() ^ self._shares.keys()):
            raise ValueError(
                f"The targets and the likelihoods disagree about {sorted(map(str, odd))}. Give "
                f"targets for {list(self._shares)}, with NaN or −100 where one is missing."
            )
        parts: dict[str, Part] = {}
        for (key, share), (site, head) in zip(
            self._shares.items(), self.heads().items(), strict=True
        ):
            own = _output_of(output, key, first=not parts)
            if own is None and (not parts or self.training):
                raise ValueError(
                    f"The network's output, a {type(output).__name__}, has no {key!r}. Name the "
                    "likelihoods by its keys or attributes, or number them for a tuple."
                )
            if own is not None:
                part = y[key] if isinstance(y, Mapping) else y
                part = part if weights is None else Weighted(part, weights)
                parts[site] = Part(head, head.tensor_of(own), part, share)
        return parts

    def nll(self, output: Data, y: Data, weights: Tensor | None = None) -> Tensor:
        parts = self.parts(output, y).values()
        return torch.stack([p.share * p.head.nll(p.output, p.y, weights) for p in parts]).sum()


def _output_of(output: Data, key: str | int, *, first: bool) -> Data:
    if isinstance(output, Tensor):  # Inception returns its main head alone in evaluation.
        return output if first else None
    if isinstance(output, Mapping):
        return output.get(key)
    return output[key] if isinstance(key, int) else getattr(output, key, None)


class Loss(Likelihood):
    """Train on ``function(output, y)``: a mean over the batch, or a loss for each row.

    Without a function, the network is given the targets, as ``labels`` if its inputs are a mapping
    or it is from Hugging Face, and its own ``loss`` is used. ``predict`` gives the mean and the
    variance of the outputs, and ``evaluate`` the draws' mean loss as ``nll``.
    """

    name = "loss"

    def __init__(self, function: Callable[[Data, Data], Tensor] | None = None) -> None:
        super().__init__()
        self.function = function

    def inputs(self, x: Data, y: Data) -> Data:
        if self.function is not None or y is None:
            return x
        y = y.targets if isinstance(y, Weighted) else y
        if isinstance(x, Mapping):
            return {**x, "labels": y}
        return (*x, y) if type(x) in (tuple, list) else (x, y)

    def tensor_of(self, output: Data) -> Data:
        return output

    def forward(self, output: Data) -> Distribution:
        named = output.get("logits") if isinstance(output, Mapping) else None
        found = tensors_in((named, getattr(output, "logits", output)))
        return Outputs(next((each for each in found if each.dim()), None), output)

    def check_targets(self, y: Data, distribution: Distribution) -> None:
        """Only the loss knows what it takes."""

    def targets(self, y: Data, distribution: Distribution) -> Targets:
        y, weights = split_weights(y, count_rows(y))
        return Targets(y, None, weights)

    def log_likelihood(self, distribution: Distribution, targets: Targets) -> Tensor:
        assert isinstance(distribution, Outputs)
        output, rows = distribution.output, count_rows(targets.values)
        loss: Data
        if self.function is not None:
            loss = self.function(output, targets.values)
        else:
            loss = (
                output.get("loss")
                if isinstance(output, Mapping)
                else getattr(output, "loss", output)
            )
            loss = loss[0] if isinstance(loss, tuple) else loss
        if not isinstance(loss, Tensor) or loss.shape[:1] not in ((), (rows,)):
            raise TypeError(
                f"The loss must be one number, or have the {rows} rows first, but it is "
                f"{loss!r:.80}."
            )
        if loss.dim() == 0 and targets.weights is not None:
            raise ValueError("Row weights need a loss for each row, as with reduction='none'.")
        return -targets.counted(per_row(loss) if loss.dim() else loss.expand(rows))


class Outputs(dist.TorchDistribution):
    """All the mass on a network's main output, with the whole ``output`` for its loss."""

    arg_constraints: ClassVar[dict[str, dist.constraints.Constraint]] = {}

    def __init__(self, main: Tensor | None, output: Data) -> None:
        self._main, self.output = main, output
        shape = torch.Size([1]) if main is None else main.shape
        super().__init__(shape[:1], shape[1:], validate_args=False)

    @property
    def mean(self) -> Tensor:
        if self._main is None:
            raise TypeError("The network returned only a loss, so there is nothing to predict.")
        return self._main

    @property
    def variance(self) -> Tensor:
        return torch.zeros_like(self.mean)

    def sample(self, sample_shape: Data = ()) -> Tensor:
        return self.mean.detach().expand(*sample_shape, *self.mean.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        raise TypeError("A loss defines no density. Use a likelihood, or evaluate the loss.")
