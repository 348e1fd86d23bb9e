"""The network at its linearisation point M: one pass with Jacobians, and f(x; M) + J(x) (θ − M)."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core.batches import Arguments
from .._core.distributions import has_classes
from .._core.foreign import parameter_table
from .._core.targets import Targets, unwrap
from .._core.tensors import Nest, map_tensors, tensors_in
from .._program.program import Conditional
from ..network.evaluation import Evaluation
from ..network.likelihood import Likelihood, Part
from ..network.runner import Runner, swapped
from .features import UNWATCHED, Watched
from .jacobians import JacobianFactors, Tape, watched
from .layers import Blocks, layer_of
from .widening import untempered_centre

Route = Literal["backward", "direct", "transposed", "pooled"]
"""How the Jacobians are found: by a ``"backward"`` pass for each output; or, for the output layer
alone, from its inputs. Its outputs then are the centre, perhaps ``"transposed"`` to have the
channels first, or ``"pooled"`` over tokens or pixels."""
Forward = Callable[[Nest, AbstractContextManager[object]], Nest]
"""The output for some inputs, as the likelihood takes it, with a context round the pass."""


@dataclass(frozen=True)
class Linearisation:
    """One head's centre, which has ``width`` entries, as linear in the weights of ``blocks``."""

    blocks: Blocks
    route: Route
    width: int

    @property
    def needs_gradients(self) -> bool:
        return self.route in ("backward", "pooled")

    @property
    def weights(self) -> list[str]:
        return [name for block in self.blocks for name in block]


class JacobianPass(NamedTuple):
    """The network's output, each linearised head's Jacobians, and the OOD score's features."""

    output: Nest
    jacobians: dict[str, list[JacobianFactors]]
    features: list[Tensor]


@dataclass(frozen=True)
class NetworkAtPoint:
    """A network and its likelihood, where ``forward`` runs it at the linearisation point."""

    runner: Runner
    likelihood: Likelihood
    forward: Forward
    running: Callable[[], AbstractContextManager[object]] = nullcontext

    @classmethod
    def of(
        cls, evaluation: Evaluation, point: Mapping[str, Tensor], varying: Collection[str] = ()
    ) -> Self:
        """The one that ``evaluation`` runs with the values ``point``."""
        likelihood = cast(Likelihood, evaluation.head)

        def forward(x: Nest, around: AbstractContextManager[object]) -> Nest:
            return evaluation(point, x, varying, likelihood.tensor_of, around)

        return cls(evaluation.runner, likelihood, forward, evaluation.running)

    def placed(self, args: Arguments) -> tuple[Nest, Nest]:
        """What the network is called with for a batch, and its targets, on its device."""
        place = self.runner.placement
        y = self.likelihood.placed(args[1], place) if len(args) > 1 else None
        return place(self.likelihood.inputs(args[0], y)), y

    def distributions(self, output: Nest) -> dict[str, Distribution]:
        """Each head's own distribution for this output."""
        with self.running():
            parts = self.likelihood.parts(output, None)
            return {site: unwrap(part.head(part.output)) for site, part in parts.items()}

    def conditionals(self, output: Nest, y: Nest) -> dict[str, Conditional]:
        """The same, each with its checked targets; or without any, with those that it expects."""
        if y is None:
            return {
                site: Conditional(1.0, own, _expected(own))
                for site, own in self.distributions(output).items()
            }
        conditionals = {}
        with self.running():
            for site, (head, head_output, head_y, _) in self.likelihood.parts(output, y).items():
                whole = head(head_output)
                head.check_targets(head_y, whole)
                conditionals[site] = Conditional(1.0, unwrap(whole), head.targets(head_y, whole))
        return conditionals

    def with_jacobians(
        self,
        x: Nest,
        heads: Mapping[str, Linearisation],
        scored: Watched = UNWATCHED,
        rows: int | None = None,
    ) -> JacobianPass:
        """One pass, and the backward passes that the ``heads`` need, from its first ``rows``."""
        with self.running():
            if not any(head.needs_gradients for head in heads.values()):
                return self._taped(x, heads, scored, rows, differentiable=False)
            differentiable = torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(x))
            tables = [parameter_table(module) for module in self.runner.modules.values()]
            with torch.inference_mode(False), torch.enable_grad():
                x = map_tensors(lambda t: t.clone() if t.is_inference() else t, x)
                frozen = [
                    ((table, key), weight.detach())
                    for table in tables
                    for key, weight in table.items()
                    if weight is not None and weight.requires_grad
                ]
                with swapped(frozen):
                    taped = self._taped(x, heads, scored, rows, differentiable)
            return taped if differentiable else map_tensors(Tensor.detach, taped)

    def _taped(
        self,
        x: Nest,
        heads: Mapping[str, Linearisation],
        scored: Watched,
        rows: int | None,
        differentiable: bool,
    ) -> JacobianPass:
        modules = self.runner.modules
        features: dict[str, Tensor] = {}
        summary: list[Tensor] = []

        def keep_features(name: str, inputs: Tensor, _: Tensor) -> None:
            features[name] = scored.features(modules[name], inputs, x)
            if name == scored.layers[0]:
                summary[:] = [scored.summary(modules[name], inputs, x)]

        tapes = {s: Tape(modules, head.blocks, head.needs_gradients) for s, head in heads.items()}
        hooks = [watched(tape.layers, tape) for tape in tapes.values()]
        hooks.append(watched({name: modules[name] for name in scored.layers}, keep_features))
        output = self.forward(x, _Nested(hooks))
        parts = self.likelihood.parts(output, None) if tapes else {}
        jacobians = {
            site: _jacobians(tapes[site], heads[site].route, part, rows, differentiable)
            for site, part in parts.items()
            if site in tapes
        }
        # These inputs may have taken another way through the network than those that were ranked.
        if len(features) < len(scored.layers):
            return JacobianPass(output, jacobians, [])
        return JacobianPass(output, jacobians, [features[name] for name in scored.layers] + summary)


def _expected(distribution: Distribution) -> Targets:
    if has_classes(distribution):
        return Targets(cast(Categorical, distribution).probs, soft=True)
    return Targets(distribution.mean)


def _jacobians(
    tape: Tape, route: Route, part: Part, rows: int | None, differentiable: bool
) -> list[JacobianFactors]:
    """One head's Jacobians. The output layer's are known from its inputs alone."""
    if route == "backward":
        centre = untempered_centre(unwrap(part.head(part.output)), part.head)
        return tape.jacobians(centre.reshape(centre.shape[0], -1)[:rows], differentiable)
    (block,) = tape.blocks
    inputs = tape.inputs(block)
    if route == "pooled":
        shares = tape.gradients(cast(Tensor, part.output).sum(), differentiable)[layer_of(block)]
        inputs = (shares.mean(2, keepdim=True) * inputs).sum(1, keepdim=True)
    return [JacobianFactors(inputs, inputs[None, :, :, :0])]


class _Nested:
    """Several contexts as one, which can be built before it is entered."""

    def __init__(self, contexts: Sequence[AbstractContextManager[object]]) -> None:
        self.contexts = contexts

    def __enter__(self) -> None:
        for context in self.contexts:
            context.__enter__()

    def __exit__(self, *_: object) -> None:
        for context in reversed(self.contexts):
            context.__exit__(None, None, None)


def linearised_output(runner: Runner, values: Mapping[str, Tensor], x: Nest) -> Nest:
    """f(x; M) + J(x) (θ − M), for the sites' ``values`` θ and the network's own weights M."""
    own = {name: runner.weight(name).value.detach() for name in runner.site_map.shapes}
    moves = {name: values[name].to(centre.dtype) - centre for name, centre in own.items()}
    outputs = []

    def run(weights: Mapping[str, Tensor]) -> list[Tensor]:
        outputs.append(runner(weights, x))
        return [tensor for tensor in tensors_in(outputs[0]) if tensor.is_floating_point()]

    with _unfused_kernels():
        centres, slopes = torch.func.jvp(run, (own,), (moves,))[:2]
    moved = map(torch.add, centres, slopes)
    return map_tensors(lambda t: next(moved) if t.is_floating_point() else t, outputs[0])


@contextmanager
def _unfused_kernels() -> Iterator[None]:
    """Torch's fused attention and recurrent kernels have no forward derivatives."""
    with sdpa_kernel(SDPBackend.MATH), ExitStack() as stack:
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        fast = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast)
        torch.backends.mha.set_fastpath_enabled(False)
        yield
