"""``PostHocLaplace``: what ``retrofit`` and ``fit`` both leave in a model, and what it predicts."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.distributions import paired_normals
from .._core.processes import GLOBAL_STATE
from .._core.tensors import Json, Nest, Placement, json_of, json_tensor
from ..network.evaluation import Evaluation
from ..network.fingerprint import Fingerprint
from ..network.layers import module_mode
from ..network.likelihood import Likelihood
from ..network.posthoc import PostHoc
from ..network.runner import Runner
from .approximation import FunctionalVariance, LinearisedLaplace
from .covariance import covariance_factor
from .features import UNWATCHED, Watched
from .linearisation import JacobianPass, Linearisation, NetworkAtPoint, linearised_output
from .ood import OODScore
from .widening import centre_of, widened

M = TypeVar("M", bound=nn.Module)
RETROFIT = "EnsemblePatchGuide.retrofit"
"""The kind of the guide that draws from an approximation."""
_SETTINGS = ("is_posterior", "example", "summary")
_HEAD_SETTINGS = ("has_classes", "scale", "noise_factor", "temperature")


@dataclass(frozen=True)
class BatchLaplace:
    """The approximation at one batch: each linearised head's functional variance, and the pass."""

    laplace: "PostHocLaplace"
    heads: Mapping[str, Likelihood]
    output: Nest
    variances: Mapping[str, FunctionalVariance]
    features: Sequence[Tensor]
    uncertainty: Tensor | None
    unfamiliarity: Tensor | None = None

    def widen(
        self, site: str, distribution: Distribution, num_draws: int, seed: int
    ) -> Iterator[tuple[float, Distribution]]:
        """The distribution with its functional variance added; for classes, draws of the logits."""
        laplace, head = self.laplace.heads.get(site), self.heads[site]
        if laplace is None:
            yield 1.0, distribution
        elif not laplace.has_classes:
            yield 1.0, widened(distribution, laplace.added_variance(self.variances[site], head))
        else:
            variance = self.variances[site]
            normals = paired_normals(num_draws, laplace.linearisation.width, seed)
            for normal in normals.to(variance.root):
                yield 1 / num_draws, laplace.at_logits(variance, distribution, head, normal)


@dataclass(frozen=True)
class PostHocLaplace(PostHoc):
    """The Laplace approximation of some ``heads``, and the ``ood_score``, at one point.

    ``example`` has the shape and type of each input of a row, for tracing.
    """

    heads: Mapping[str, LinearisedLaplace]
    ood_score: OODScore | None
    example: Json = None
    summary: str = ""

    @property
    def needs_gradients(self) -> bool:
        return any(head.linearisation.needs_gradients for head in self.heads.values())

    def pass_over(self, network: NetworkAtPoint, x: Nest) -> JacobianPass:
        """One pass over ``x``, with the Jacobians and the features that this needs."""
        heads = {site: head.linearisation for site, head in self.heads.items()}
        return network.with_jacobians(
            x, heads, self.ood_score.watched if self.ood_score else UNWATCHED
        )

    def at_batch(self, network: NetworkAtPoint, forward: JacobianPass) -> BatchLaplace:
        """What a pass implies, but for its rows' ranks."""
        distributions, heads = network.distributions(forward.output), network.likelihood.heads()
        variances = {
            site: self.heads[site].functional_variance(
                jacobians, centre_of(distributions[site]).shape
            )
            for site, jacobians in forward.jacobians.items()
        }
        uncertainty, first = None, next(iter(distributions))
        if self.ood_score is not None:
            is_widened = first in variances and not self.heads[first].has_classes
            variance = variances[first].diagonal() if is_widened else None
            uncertainty = self.ood_score.uncertainty(distributions[first], heads[first], variance)
        return BatchLaplace(self, heads, forward.output, variances, forward.features, uncertainty)

    def unfamiliarity(self, batch: BatchLaplace) -> Tensor | None:
        if self.ood_score is None or not batch.features:
            return None
        return self.ood_score(batch.features, batch.uncertainty)

    def correct(self, evaluation: Evaluation, x: Nest, varying: Collection[str]) -> BatchLaplace:
        point = evaluation.runner.placement(self.point)
        network = NetworkAtPoint.of(evaluation, point, () if self.needs_gradients else varying)
        batch = self.at_batch(network, self.pass_over(network, x))
        return replace(batch, unfamiliarity=self.unfamiliarity(batch))

    def run_network(self, runner: Runner, values: Mapping[str, Tensor], x: Nest) -> Nest:
        with GLOBAL_STATE, module_mode(runner.net, training=False):
            if runner.site_map.has_hidden_sites:
                return linearised_output(runner, values, x)
            return runner(values, x)  # It is linear in its output layer already.

    def shrink_noise(self, likelihood: Likelihood) -> None:
        with torch.inference_mode(False):  # The Jacobians' backward pass will meet it.
            for site, head in likelihood.heads().items():
                if site in self.heads:
                    head.temperature = head.temperature * head.temperature.new_tensor(
                        self.heads[site].noise_factor
                    )

    @property
    def scores_rows(self) -> bool:
        return self.ood_score is not None

    def suits(self, kind: str | None) -> bool:
        return self.is_posterior == (kind == RETROFIT)

    def widens(self, site: str) -> bool:
        return site in self.heads

    def for_widening(self) -> Self | None:
        return replace(self, ood_score=None) if self.heads else None

    def to(self, place: Placement) -> Self:
        place = place.precise
        modules = [head.covariance for head in self.heads.values()]
        first = next((t for m in (*modules, self.ood_score) if m for t in m.buffers()), None)
        if first is None or place.holds(first):
            return self
        heads = {
            s: replace(h, covariance=_moved(h.covariance, place)) for s, h in self.heads.items()
        }
        ood_score = None if self.ood_score is None else _moved(self.ood_score, place)
        return replace(self, heads=heads, ood_score=ood_score)

    def state(self) -> dict[str, Tensor]:
        heads, tensors = {}, {f"{self.KEY}.point.{name}": t for name, t in self.point.items()}
        for number, (site, head) in enumerate(self.heads.items()):
            numbers = {name: getattr(head, name) for name in _HEAD_SETTINGS}
            heads[site] = asdict(head.linearisation) | numbers
            tensors |= head.covariance.state_dict(prefix=f"{self.KEY}.covariance{number}.")
        if self.ood_score is not None:
            tensors |= self.ood_score.state_dict(prefix=f"{self.KEY}.ood.")
        settings = {name: getattr(self, name) for name in _SETTINGS} | {
            "heads": heads,
            "watched": None if self.ood_score is None else self.ood_score.watched,
            "fingerprint": self.fingerprint.entries,
        }
        return {self.KEY: json_tensor(settings), **tensors}

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        def section(name: str) -> dict[str, Tensor]:
            start = f"{cls.KEY}.{name}."
            return {
                k.removeprefix(start): t.clone() for k, t in state.items() if k.startswith(start)
            }

        settings = json_of(state[cls.KEY])
        heads = {
            site: LinearisedLaplace(
                Linearisation(head["blocks"], head["route"], head["width"]),
                covariance_factor(section(f"covariance{number}")),
                **{name: head[name] for name in _HEAD_SETTINGS},
            )
            for number, (site, head) in enumerate(settings["heads"].items())
        }
        watched = settings["watched"]
        return cls(
            point=section("point"),
            fingerprint=Fingerprint(settings["fingerprint"]),
            heads=heads,
            ood_score=None if watched is None else OODScore(Watched(*watched), section("ood")),
            **{name: settings[name] for name in _SETTINGS},
        )


def _moved(module: M, place: Placement) -> M:
    with torch.inference_mode(False):
        return copy.deepcopy(module).to(device=place.device, dtype=place.dtype)
