"""``Likelihood``: from a network's output to a distribution, and what its targets are worth."""

import warnings
from collections.abc import Mapping
from typing import Literal, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.nn import functional

from .._data import Data
from .._predictive import (
    IGNORED,
    Prediction,
    Targets,
    Weighted,
    check_labels,
    check_probabilities,
    per_row,
    read_targets,
    score_prediction,
    unwrap,
)

OBSERVED = "obs"


class Part(NamedTuple):
    """One head: its likelihood, output and targets, and its ``share`` of the loss."""

    head: "Likelihood"
    output: Data
    y: Data
    share: float = 1.0


class Likelihood(nn.Module):
    """Turns a network's output into a distribution. A subclass defines ``base``.

    To work with ``calibrate``, divide a categorical's or Bernoulli's logits by ``factor``, or
    multiply a scale by it, and say which in ``tempers``. ``class_dim`` is where
    ``Prediction.mean`` keeps the classes. A file only loads into a likelihood of its ``name``.

    Targets that are NaN or the ``ignore_index`` are left out. ``label_smoothing``, ``class_weight``
    and ``pos_weight`` act on the training loss as in torch, and on no score.
    """

    name = "custom"
    tempers: Literal["logits", "scale"] | None = None
    class_dim = -1
    ignore_index: int | None = IGNORED
    label_smoothing = 0.0
    takes_probabilities = False
    temperature: Tensor
    class_weight: Tensor | None
    pos_weight: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.register_buffer("class_weight", None, persistent=False)
        self.register_buffer("pos_weight", None, persistent=False)

    @property
    def factor(self) -> Tensor | float:
        """The temperature, which takes no part in training."""
        return 1.0 if self.training and torch.is_grad_enabled() else self.temperature

    @property
    def reshapes_loss(self) -> bool:
        weighted = self.class_weight is not None or self.pos_weight is not None
        return weighted or self.label_smoothing > 0

    def cool(self) -> None:
        """Forget any calibration."""
        for head in self.heads().values():
            head.temperature = head.temperature.new_ones(())

    def output_axis(self, shape: torch.Size) -> int | None:
        """Which dimension of a prediction counts its outputs, if it has several."""
        return len(shape) - 1 if len(shape) > 1 else None

    def heads(self) -> dict[str, "Likelihood"]:
        """The likelihood of each observed site."""
        return {OBSERVED: self}

    def inputs(self, x: Data, y: Data) -> Data:
        """What the network is called with."""
        return x

    def parts(self, output: Data, y: Data) -> dict[str, Part]:
        """What each observed site gets of ``tensor_of``'s output, and of the targets."""
        return {OBSERVED: Part(self, output, y)}

    def tensor_of(self, output: Data) -> Data:
        """The tensor inside what the network returned, in at least single precision."""
        if not isinstance(output, Tensor):
            named = output if isinstance(output, Mapping) else _fields(output)
            _warn_about_auxiliary_heads(named)
            output = named.get("logits", named.get("out", getattr(output, "logits", output)))
        if not isinstance(output, Tensor):
            raise TypeError(
                f"The network returned a {type(output).__name__}, but the {self.name!r} likelihood "
                "needs a tensor, or an object with `logits`. Return a tensor, or pass a mapping of "
                "likelihoods, or one of your own that takes this output."
            )
        return output.float() if output.dtype in (torch.bfloat16, torch.float16) else output

    def forward(self, output: Data) -> Distribution:
        base = self.base(output)
        if not isinstance(base, Distribution) or not base.batch_shape:
            raise TypeError(
                "A likelihood must return a distribution whose first batch dimension is the "
                f"rows of the data, but this one returned {base!r}."
            )
        plain = len(base.batch_shape) == 1 and callable(base)  # Pyro samples only its own kind.
        return base if plain else dist.Independent(base, len(base.batch_shape) - 1)

    def base(self, output: Data) -> Distribution:
        """The targets' distribution, whose first batch dimension is the rows."""
        raise NotImplementedError(f"{type(self).__name__} has to define base(self, output).")

    def check_targets(self, y: Data, distribution: Distribution) -> None:
        """Raise if ``y`` holds impossible values. This reads them, so it waits for the device."""
        base, y = unwrap(distribution), y.targets if isinstance(y, Weighted) else y
        if not isinstance(y, Tensor):
            return
        if isinstance(base, Categorical):
            classes = base.logits.shape[-1]
            if y.dim() == base.logits.dim() and y.shape[self.class_dim] == classes:
                check_probabilities(y, self.class_dim, self.ignore_index)
            else:
                check_labels(y, classes, self.ignore_index)
        elif isinstance(base, Bernoulli):
            check_probabilities(y, None, self.ignore_index)
        elif base.support is not None:
            # Bounds that differ by row, as a binomial's do, cannot be checked against other rows.
            by_row = any(isinstance(b, Tensor) and b.dim() for b in vars(base.support).values())
            if not by_row:
                inside = base.support.check(y)
                if not (inside | y.isnan().reshape(*inside.shape, -1).any(-1)).all():
                    raise ValueError(
                        f"Some targets lie outside the likelihood's support, {base.support}. "
                        "Correct them, or choose a likelihood that allows them."
                    )

    def targets(self, y: Data, distribution: Distribution) -> Targets:
        """``y`` as the distribution takes it, with its mask and weights."""
        return read_targets(y, distribution, self.ignore_index, self.class_dim)

    def log_likelihood(self, distribution: Distribution, targets: Targets) -> Tensor:
        """What training maximises, for each row."""
        base, values = unwrap(distribution), targets.values
        if self.reshapes_loss and isinstance(base, Categorical):
            logits = base.logits.flatten(0, -2)
            flat = values.reshape(logits.shape).to(logits) if targets.soft else values.flatten()
            terms = -functional.cross_entropy(
                logits,
                flat,
                self.class_weight,
                reduction="none",
                label_smoothing=self.label_smoothing,
            ).view(base.batch_shape)
        elif self.reshapes_loss and isinstance(base, Bernoulli):
            values = values + self.label_smoothing * (0.5 - values)
            terms = -functional.binary_cross_entropy_with_logits(
                base.logits, values, reduction="none", pos_weight=self.pos_weight
            )
        else:
            terms = targets.log_prob(base)
        return per_row(targets.counted(terms))

    def nll(self, output: Data, y: Data, weights: Tensor | None = None) -> Tensor:
        """The mean over the rows of the negative log-likelihood, each times its weight."""
        distribution = self(output)
        rows = self.log_likelihood(distribution, self.targets(y, distribution))
        return -(rows if weights is None else rows * weights).mean()

    def scores(self, prediction: Prediction, y: Tensor) -> dict[str, Tensor]:
        """Numbers for each datum. ``evaluate`` reports the mean of any that a subclass adds."""
        return score_prediction(prediction, y)


def warn_about_probabilities(part: Part) -> None:
    """For a final softmax that ``lift`` could not see in the network's code."""
    head, output = part.head, part.output
    as_logits = head.name == "categorical" and not head.takes_probabilities
    if as_logits and output.min() >= 0 and (output.sum(head.class_dim) - 1).abs().max() < 1e-4:
        warnings.warn(
            "The network returns probabilities, which are being read as logits. Remove its "
            "final softmax, or set model.likelihood.takes_probabilities = True.",
            stacklevel=2,
        )


def _fields(output: object) -> Mapping[str, Data]:
    names = getattr(output, "_fields", None)
    return {name: getattr(output, name) for name in names} if names else {}


def _warn_about_auxiliary_heads(named: Mapping[str, Data]) -> None:
    for key, value in named.items():
        if str(key).startswith("aux") and isinstance(value, Tensor) and value.requires_grad:
            main = "logits" if "logits" in named else "out"
            warnings.warn(
                f"The network's output {key!r} is in no loss, so that head does not train. Pass "
                f"lift(net, {{{main!r}: 'categorical', {key!r}: ('categorical', 0.4)}}, ...).",
                stacklevel=2,
            )
