"""``Likelihood``: from a network's output to a distribution, for one head or several, or a loss."""

import warnings
from collections.abc import Mapping
from typing import Literal, NamedTuple, Protocol, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical, Distribution
from torch.nn import functional

from .._core.distributions import per_row
from .._core.foreign import is_traced
from .._core.targets import (
    IGNORED,
    Targets,
    Weighted,
    check_labels,
    check_probabilities,
    read_targets,
    unwrap,
)
from .._core.tensors import Data, N, Nest, Placement

OBSERVED = "obs"
PerOutput: TypeAlias = float | list["PerOutput"]
"""One number, or one for each output, as ``Tensor.tolist`` gives them."""
OPTIONAL_BUFFERS = ("offset", "class_weight", "pos_weight", "shift", "stretch", "origin")
"""A likelihood's tensors that exist only once an option, a calibration or units need them."""


class Scorable(Protocol):
    """A ``Prediction``, as far as a likelihood needs one."""

    def scores(self, y: Tensor) -> dict[str, Tensor]: ...


class Part(NamedTuple):
    """One head: its likelihood, output and targets, and its ``share`` of the loss."""

    head: "Likelihood"
    output: Nest
    y: Nest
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
    takes_probabilities: bool | None = False
    channels: int | None = None
    output_shape: tuple[int, ...] | None = None
    temperature: Tensor
    offset: Tensor | None
    class_weight: Tensor | None
    pos_weight: Tensor | None
    shift: Tensor | None
    stretch: Tensor | None
    origin: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        for name in OPTIONAL_BUFFERS:
            self.register_buffer(name, None)
        self.register_load_state_dict_pre_hook(_make_room)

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
            head.temperature, head.offset = head.temperature.new_ones(()), None

    def notice(self, output: Data) -> None:
        """Learn what the network's output is like, the first time that it can be seen."""
        wanted = self.output_shape is None and hasattr(self, "function") and not is_traced()
        if wanted and isinstance(output, Tensor) and output.requires_grad:
            self.output_shape = tuple(output.shape[1:])

    def fingerprint(self, output: Tensor) -> list[float]:
        """What a user's function, which no file can hold, makes of this ``output``."""
        return []

    def match_labels(self, y: Data) -> Data:
        """``y`` once whatever is given for each of a frame's columns has been matched by name."""
        return y

    def placed(self, y: N, place: Placement) -> N:
        """Targets on the device, in at least single precision; with an ``origin``, in double."""
        return (place.precise if self.origin is None else Placement(place.device, torch.float64))(y)

    def output_axis(self, shape: torch.Size) -> int | None:
        """Which dimension of a prediction counts its outputs, if it has several."""
        if len(shape) > 2 and shape[1] == self.channels:
            return 1
        return len(shape) - 1 if len(shape) > 1 else None

    def temperature_shape(self, shape: torch.Size) -> tuple[int, ...]:
        """That of a temperature for each output of a prediction of this ``shape``; or of one."""
        return ()

    def heads(self) -> dict[str, "Likelihood"]:
        """The likelihood of each observed site."""
        return {OBSERVED: self}

    def inputs(self, x: Nest, y: Nest) -> Nest:
        """What the network is called with."""
        return x

    def parts(self, output: Nest, y: Nest) -> dict[str, Part]:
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
        self.notice(output)
        base = self.base(output)
        if not isinstance(base, Distribution) or not base.batch_shape:
            raise TypeError(
                "A likelihood must return a distribution whose first batch dimension is the "
                f"rows of the data, but this one returned {base!r}."
            )
        plain = len(base.batch_shape) == 1 and callable(base)  # Pyro samples only its own kind.
        return base if plain else dist.Independent(base, len(base.batch_shape) - 1)

    def base(self, output: Data) -> Distribution:
        """The targets' distribution, given the network's ``output``. The rows come first."""
        raise NotImplementedError(f"{type(self).__name__} has to define base(self, output).")

    def check_targets(self, y: Nest, distribution: Distribution) -> None:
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

    def targets(self, y: Nest, distribution: Distribution) -> Targets:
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

    def nll(self, output: Data, y: Nest, weights: Tensor | None = None) -> Tensor:
        """The mean over the rows of the negative log-likelihood, each times its weight."""
        distribution = self(output)
        rows = self.log_likelihood(distribution, self.targets(y, distribution))
        return -(rows if weights is None else rows * weights).mean()

    def scores(self, prediction: Scorable, y: Tensor) -> dict[str, Tensor]:
        """Numbers for each datum. ``evaluate`` reports the mean of any that a subclass adds."""
        return prediction.scores(y)


def _make_room(head: Likelihood, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give the buffers whose shapes depend on the fit those of the ``state`` that is loading."""
    for name in ("temperature", *OPTIONAL_BUFFERS):
        if prefix + name in state:
            setattr(head, name, state[prefix + name].to(head.temperature, copy=True))
        elif name != "temperature" and (kept := getattr(head, name)) is not None:
            state[prefix + name] = kept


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

    def match_labels(self, y: Data) -> Data:
        if set(getattr(y, "columns", ())) == self._shares.keys():
            y = {key: y[key] for key in self._shares}
        for key, head in zip(self._shares, self.heads().values(), strict=True):
            head.match_labels(y.get(key) if isinstance(y, Mapping) else y)
        return y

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

    def nll(self, output: Data, y: Nest, weights: Tensor | None = None) -> Tensor:
        parts = self.parts(output, y).values()
        return torch.stack([p.share * p.head.nll(p.output, p.y, weights) for p in parts]).sum()


def _output_of(output: Data, key: str | int, *, first: bool) -> Data:
    if isinstance(output, Tensor):  # Inception returns its main head alone in evaluation.
        return output if first else None
    if isinstance(output, Mapping):
        return output.get(key)
    return output[key] if isinstance(key, int) else getattr(output, key, None)
