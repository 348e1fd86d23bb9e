"""``Doubt``: what a lifted model keeps of the places where it has had data."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from .._core.foreign import Table, is_traced, parameter_table
from .._core.prediction import entropy
from .._core.targets import unwrap
from .._core.tensors import Data, Placement, json_of, json_tensor, map_tensors, tensors_in
from .._core.widening import centre_of, has_classes, lower_root, shifted, widened
from .._family.scales import Factors, Kronecker, Scale, scale_of
from .familiarity import Familiarity, row_features
from .jacobians import Tape, layer_of, watched
from .likelihood import Likelihood
from .runner import Runner, swapped

DOUBT = "doubt"
Route = Literal["backward", "direct", "transposed", "pooled"]
"""How the Jacobians are found: by a ``"backward"`` pass for each output; or, for the output layer
alone, from its inputs. Its outputs then are the centre, perhaps ``"transposed"`` to have the
channels first, or ``"pooled"`` over tokens or pixels."""
Run = Callable[[Data, AbstractContextManager[object]], Data]
"""The network's output for some inputs, with a context around the pass."""
_CHUNK = 2**23


class Spread(NamedTuple):
    """A centre's uncertainty: ``root @ z``, or with a ``rotation``, ``rotation @ (root * z)``."""

    root: Tensor
    rotation: Tensor | None
    shape: torch.Size
    transposed: bool

    def variance(self) -> Tensor:
        squares = self.root.square()
        mixed = squares.sum(-1) if self.rotation is None else squares @ self.rotation.square().T
        return (mixed.mT if self.transposed else mixed).reshape(self.shape)

    def shift(self, normal: Tensor) -> Tensor:
        """The centre's move at z = ``normal`` [C], or its moves at each of several [S, C]."""
        z = normal[..., None, None, :]
        moved = (
            (self.root * z).sum(-1) if self.rotation is None else self.root * z @ self.rotation.T
        )
        return (moved.mT if self.transposed else moved).reshape(*normal.shape[:-1], *self.shape)


@dataclass
class Linearisation:
    """One head's centre as a linear function of the weights in ``blocks``, with ``width`` outputs.

    ``classes`` have draws of their logits. Any other spread follows the noise when that is
    calibrated, away from its ``temperature`` now.
    """

    blocks: list[list[str]]
    route: Route
    width: int
    classes: bool = False
    temperature: list[float] = field(default_factory=lambda: [1.0])
    scale: Scale | None = None

    def spread(self, factors: Sequence[Factors], distribution: Distribution) -> Spread:
        """The centre's uncertainty at a ``size`` of 1."""
        scale, shape, inputs = self.scale, centre_of(distribution).shape, factors[0].inputs
        assert scale is not None
        if self.route != "backward":
            assert isinstance(scale, Kronecker)
            return Spread(scale.along_left(inputs), scale.axes(0)[0], shape, self.route[0] == "t")
        found = []
        for part in in_chunks(factors):
            roots = scale.roots(part).transpose(0, 1)
            if has_classes(distribution):
                found.append(lower_root(roots @ roots.mT))
            else:
                found.append((roots.square().sum(2, True) + 1e-30).sqrt())
        return Spread(torch.cat(found), None, shape, False)

    def applied(
        self,
        spread: Spread,
        distribution: Distribution,
        head: Likelihood,
        normal: Tensor | None,
        copies: int = 1,
    ) -> Distribution:
        """``distribution`` widened; or for classes, at the standard ``normal`` draw.

        It may hold several ``copies`` of the rows.
        """
        assert self.scale is not None
        size, now = self.scale.size, head.temperature
        if normal is not None:
            return shifted(distribution, spread.shift(normal * size) / now)
        then = now.new_tensor(self.temperature)
        factor = now / (then.view(now.shape) if then.numel() == now.numel() else then.mean())
        variance = spread.variance() * (size * factor).square()
        return widened(distribution, torch.cat([variance] * copies))


def in_chunks(factors: Sequence[Factors]) -> list[Sequence[Factors]]:
    """The factors of so few rows at a time that their Jacobians take little memory."""
    if is_traced():
        return [factors]
    size = sum(len(g) * g.shape[3] * a.shape[2] for a, g in factors)
    step = max(_CHUNK // size, 1)
    starts = range(0, len(factors[0].inputs), step)
    return [[Factors(a[i : i + step], g[:, i : i + step]) for a, g in factors] for i in starts]


class Look(NamedTuple):
    """One pass: the network's output, each linearised head's factors, and the watched features."""

    output: Data
    factors: dict[str, list[Factors]]
    features: list[Tensor]


class Reading(NamedTuple):
    """What a look implies: each linearised head's spread, and the first head's ``row_doubt``."""

    spreads: dict[str, Spread]
    doubt: Tensor | None


@dataclass
class Doubt:
    """The ``heads`` whose spread is known, and the ``familiarity`` of inputs.

    Both were measured on one network, the anchor: the model's own, but for these ``values``.
    ``stamp`` tells whether its weights have changed since. ``example`` has the shape and type of
    each input of a row. A model ``is_retrofit`` if the guide's own draws make the spread, and
    ``is_linear`` if they act through the network's linearisation. ``caveat`` goes with the
    unfamiliarity.
    """

    heads: dict[str, Linearisation] = field(default_factory=dict)
    familiarity: Familiarity | None = None
    values: dict[str, Tensor] = field(default_factory=dict)
    stamp: dict[str, list[float]] = field(default_factory=dict)
    example: Data = None
    is_retrofit: bool = False
    is_linear: bool = False
    caveat: str | None = None
    summary: str = ""

    @property
    def needs_gradients(self) -> bool:
        return any(each.route in ("backward", "pooled") for each in self.heads.values())

    def is_current(self, net: nn.Module) -> bool:
        """Whether the network still has the weights that this was measured on, in any type."""
        for name, values in self.stamp.items():
            now = _entries(net.get_parameter(name)).cpu()
            then = torch.tensor(values, dtype=torch.float64, device="cpu").to(now)
            if now.shape != then.shape or not torch.allclose(now, then, 1e-6, 0):
                return False
        return True

    def follow(self, place: Placement) -> None:
        """Move to the network's device and type."""
        for module in (self.familiarity, *(each.scale for each in self.heads.values())):
            if module is not None and (first := next(module.buffers(), None)) is not None:
                place.precise.adopt(module, first)

    def look(
        self, runner: Runner, likelihood: Likelihood, run: Run, x: Data, rows: int | None = None
    ) -> Look:
        """Make one pass, and the backward passes that the ``heads`` need, from so many ``rows``."""
        if not self.needs_gradients:
            return self._look(runner, likelihood, run, x, False, rows)
        wanted = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(x))
        tables = [parameter_table(module) for module in runner.modules.values()]
        learning = [
            (t, k) for t in tables for k, p in t.items() if p is not None and p.requires_grad
        ]
        with torch.inference_mode(False), torch.enable_grad():
            x = map_tensors(lambda t: t.clone() if t.is_inference() else t, x)
            with swapped([((table, key), table[key].detach()) for table, key in learning]):
                found = self._look(runner, likelihood, run, x, wanted, rows)
        return found if wanted else map_tensors(Tensor.detach, found)

    def _look(
        self,
        runner: Runner,
        likelihood: Likelihood,
        run: Run,
        x: Data,
        differentiable: bool,
        rows: int | None,
    ) -> Look:
        features: dict[str, Tensor] = {}
        names = [] if self.familiarity is None else self.familiarity.layers

        def note(name: str, inputs: Tensor, _: Tensor) -> None:
            features[name] = row_features(runner.modules[name], inputs, x)

        tapes = {
            site: Tape(runner.modules, each.blocks, each.route in ("backward", "pooled"))
            for site, each in self.heads.items()
        }
        hooks = [watched(tape.layers, tape) for tape in tapes.values()]
        output = run(x, _Together([*hooks, watched({n: runner.modules[n] for n in names}, note)]))
        factors = {}
        for site, part in likelihood.parts(output, None).items() if tapes else ():
            if site not in tapes:
                continue
            tape, route = tapes[site], self.heads[site].route
            if route == "backward":
                centre = untempered(unwrap(part.head(part.output)), part.head)
                factors[site] = tape.factors(
                    centre.reshape(centre.shape[0], -1)[:rows], differentiable
                )
                continue
            inputs = tape.inputs(block := tape.blocks[0])
            if route == "pooled":
                shares = tape.gradients(part.output.sum(), differentiable)[layer_of(block)]
                inputs = shares.mean(2)[:, None] @ inputs
            factors[site] = [Factors(inputs, inputs[None, :, :, :0])]
        # These inputs may have taken another way through the network than those that were ranked.
        whole = len(features) == len(names)
        return Look(output, factors, [features[name] for name in names] if whole else [])

    def reading(self, look: Look, likelihood: Likelihood) -> Reading:
        spreads, doubt = {}, None
        for number, (site, part) in enumerate(likelihood.parts(look.output, None).items()):
            distribution = unwrap(part.head(part.output))
            if site in self.heads:
                spreads[site] = self.heads[site].spread(look.factors[site], distribution)
            if number == 0 and self.familiarity is not None:
                doubt = row_doubt(distribution, part.head, spreads.get(site))
        return Reading(spreads, doubt)

    def state(self) -> Table:
        """The entries of the model's ``state_dict``. A retrofit's scale is in its guide's."""
        plain = ("stamp", "example", "is_retrofit", "is_linear", "caveat", "summary")
        settings = {name: getattr(self, name) for name in plain}
        settings["heads"] = {s: vars(replace(each, scale=None)) for s, each in self.heads.items()}
        settings["layers"] = None if self.familiarity is None else self.familiarity.layers
        scales = {f"scale{i}": each.scale for i, each in enumerate(self.heads.values())}
        found = {f"{DOUBT}.values.{name}": value for name, value in self.values.items()}
        for name, module in {"familiarity": self.familiarity, **scales}.items():
            found |= {} if module is None else module.state_dict(prefix=f"{DOUBT}.{name}.")
        return {DOUBT: json_tensor(settings), **found}

    @classmethod
    def of(cls, state: Mapping[str, Tensor]) -> Self | None:
        """The one whose ``state`` this holds."""
        if DOUBT not in state:
            return None

        def part(name: str) -> dict[str, Tensor]:
            start = f"{DOUBT}.{name}."
            return {
                k.removeprefix(start): t.clone() for k, t in state.items() if k.startswith(start)
            }

        saved = json_of(state[DOUBT])
        found = cls(**{f.name: saved[f.name] for f in fields(cls) if f.name in saved})
        found.heads = {site: Linearisation(**each) for site, each in saved["heads"].items()}
        for i, each in enumerate(found.heads.values()):
            each.scale = scale_of(tensors) if (tensors := part(f"scale{i}")) else None
        if saved["layers"] is not None:
            found.familiarity = Familiarity(saved["layers"], part("familiarity"))
        found.values = part("values")
        return found


class _Together:
    def __init__(self, contexts: Sequence[AbstractContextManager[object]]) -> None:
        self.contexts = contexts

    def __enter__(self) -> None:
        for context in self.contexts:
            context.__enter__()

    def __exit__(self, *_: object) -> None:
        for context in reversed(self.contexts):
            context.__exit__(None, None, None)


def untempered(distribution: Distribution, head: Likelihood) -> Tensor:
    """The centre, which for classes is the logits at a temperature of 1."""
    return centre_of(distribution) * (head.temperature if has_classes(distribution) else 1)


def row_doubt(distribution: Distribution, head: Likelihood, spread: Spread | None) -> Tensor | None:
    """For each row, the entropy at a temperature of 1, or else the centre's variance."""
    if not has_classes(distribution):
        each = None if spread is None else spread.variance()
    elif isinstance(distribution, Categorical):
        each = entropy(untempered(distribution, head).log_softmax(-1))
    else:
        logits = untempered(distribution, head)
        each = entropy(torch.stack([logits, torch.zeros_like(logits)], -1).log_softmax(-1))
    return None if each is None else each.reshape(each.shape[0], -1).mean(1)


def stamp_of(runner: Runner) -> dict[str, list[float]]:
    """A few entries of a few of the point estimates, by preference of those that train."""
    points = runner.trainable_points() or runner.points
    names = [name for name, each in points.items() if each.is_floating_point() and each.numel()]
    return {name: _entries(points[name]).tolist() for name in names[:: len(names) // 4 + 1]}


def _entries(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: weight.numel() // 16 + 1]
