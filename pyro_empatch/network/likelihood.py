"""``Likelihood``: from a network's output to a distribution, for one head or several, or a loss."""

import warnings
from collections.abc import Callable, Mapping
from typing import ClassVar, Literal, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.nn import functional

from .._core.distributions import per_row
from .._core.prediction import Prediction
from .._core.scores import score_prediction
from .._core.targets import (
    IGNORED,
    Targets,
    Weighted,
    check_labels,
    check_probabilities,
    read_targets,
    split_weights,
    unwrap,
)
from .._core.tensors import Data, count_rows, tensors_in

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

    def reset_temperature(self) -> None:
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
    """Warn about a final softmax that ``lift`` could not see in the network's code."""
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
            head_output = _output_of(output, key, first=not parts)
            if head_output is None and (not parts or self.training):
                raise ValueError(
                    f"The network's output, a {type(output).__name__}, has no {key!r}. Name the "
                    "likelihoods by its keys or attributes, or number them for a tuple."
                )
            if head_output is not None:
                part = y[key] if isinstance(y, Mapping) else y
                part = part if weights is None else Weighted(part, weights)
                parts[site] = Part(head, head.tensor_of(head_output), part, share)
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
        """Accept any targets: only the loss knows what it takes."""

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
