"""The log evidence, by importance sampling from a guide or by bridging it with chains."""

import math
import warnings
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Chi2
from torch.nn import functional

from .._core.processes import Seed, seed_from, seeded, shared_seed
from .._core.tensors import Data
from .._program.arguments import Model
from ..posterior.importance import affordable_draws, importance
from ..posterior.joint import LogJoint
from ..posterior.tempering import Broad, temper
from ..prediction.batches import whole_data
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from .proposal import Proposal
from .result import Chains
from .running import run_chains
from .start import ChainStart

_DRAWS, _FEWEST_EFFECTIVE = 16_000, 1000
_EVEN, _HEAVY_SHARE, _FREEDOM = 0.9, 0.1, 1.0
_CHAIN_ESS, _CHAIN_DRAWS = 1600, 100_000
_TEMPERED_RUNS, _MOST_EXCESS = 8, 4.0


class Evidence(NamedTuple):
    """``estimate`` of log p(data), its standard error ``se``, and the ``method`` that gave it."""

    estimate: float
    se: float
    method: Literal["importance", "bridge", "tempering"]


def log_evidence(
    model: Model, guide: Source, data: Data = (), *, seed: Seed | None = None
) -> Evidence:
    """log p(data), for Bayes factors. Every prior must be proper, and every density normalised.

    It samples by importance where the weights have a finite variance, and otherwise runs chains
    and bridges between the two (Meng and Wong, 1996). It looks for every mode first, and
    tempers where they are too many to weigh. Any ``pyro.param`` keeps its fitted value.

    :param guide: any continuous guide that was fitted to ``data``, the result of ``sample``, or
        ArviZ's export of that, also as a file. It only says where to look: unless it is a posterior
        guide, one is fitted from there.
    """
    is_own = isinstance(guide, Chains) and guide.guide.model is model
    fit = resolve(model, guide.guide if isinstance(guide, Chains) and is_own else guide)
    with seeded(shared_seed() if seed is None else seed_from(seed)):
        proposal = Proposal(fit, whole_data(fit, data, None))
        if proposal.is_ours and not proposal.components.is_whitened:
            raise TypeError(
                "log_evidence needs a guide that has been fitted, or chains from sample."
            )
        with proposal.log_joint() as joint:
            if joint.improper:
                raise ValueError(
                    f"The prior of {joint.improper[0]!r} is improper, so the model has no "
                    "evidence. Give it a proper one, or compare models with diagnostics.loo."
                )
            evidence, problem = evidence_of(*proposal.start(joint, "full"))
    if problem is not None or evidence.se > 0.5:
        cause = problem or "The guide and the posterior hardly overlap."
        warnings.warn(f"The evidence and its error are not to be trusted. {cause}", stacklevel=2)
    return evidence


def evidence_of(joint: LogJoint, start: ChainStart) -> tuple[Evidence, str | None]:
    """The log integral of ``joint``, and any reason to doubt it."""
    modes = start.modes
    if not (modes.is_complete or modes.labellings_left_out):
        return _tempered(joint), modes.caveat
    evidence, problem = _over_the_modes(
        joint, replace(start, modes=replace(modes, is_complete=True))
    )
    if modes.relabelling is not None and modes.labellings_left_out:
        estimate = evidence.estimate + math.log(modes.relabelling.labellings)
        doubt = f"It counts one labelling's mass for each, as if none overlapped. {modes.caveat}"
        return evidence._replace(estimate=estimate), problem or doubt
    # A tempered run's evidence is unbiased, so a poor run is too low and raises no alarm.
    if (excess := modes.log_evidence - evidence.estimate) > _MOST_EXCESS:
        problem = f"A tempered run found {excess:.1f} nats more, so a mode may be missing."
    return evidence, problem


def _tempered(joint: LogJoint) -> Evidence:
    """The mean of several tempered runs, which count modes without telling them apart."""
    broad = Broad.around(joint.other_starts(), joint.start)
    generator = torch.Generator().manual_seed(shared_seed())
    runs = [temper(joint, broad, generator) for _ in range(_TEMPERED_RUNS)]
    estimates = torch.tensor([-math.inf if run is None else run.log_evidence for run in runs])
    estimate = float(estimates.logsumexp(0)) - math.log(len(runs))
    return Evidence(estimate, _relative_error(estimates), "tempering")


def _over_the_modes(joint: LogJoint, start: ChainStart) -> tuple[Evidence, str | None]:
    weighted = importance(joint, *_defensive_draws(start, affordable_draws(joint, _DRAWS)))
    ess, proposed, count = weighted.relative_ess, weighted.log_weights, len(weighted.points)
    if ess > _EVEN * (1 - _HEAVY_SHARE) or (
        weighted.pareto_k < 0.5 and ess * count > _FEWEST_EFFECTIVE
    ):
        estimate = float(proposed.logsumexp(0)) - math.log(count)
        return Evidence(estimate, _relative_error(proposed), "importance"), None
    run, problem = run_chains(joint, start, _CHAIN_ESS, None, _CHAIN_DRAWS, False)
    log_prob, affine = run.stats["lp"], start.affine
    log_q = _log_defensive(affine.invert(run.coordinates.flatten(0, 1)), start) - affine.log_det()
    return bridge(proposed, log_prob - log_q.view_as(log_prob)), problem


def _defensive_draws(start: ChainStart, count: int) -> tuple[Tensor, Tensor]:
    """Draws of the guide, but for a share from a Student t, with their log density.

    A Gaussian's weights have an infinite variance under heavier tails, which its own draws do not
    show. The mixture bounds them (Hesterberg, 1995).
    """
    means = start.means
    u = start.place(start.pick(count), torch.randn(count, means.shape[1], dtype=means.dtype))
    heavy = torch.rand(count) < _HEAVY_SHARE
    u = (means.mean(0) + _heavy_tailed(means).sample((count,))).where(heavy[:, None], u)
    points, log_det = start.latents_at(u)
    return points, _log_defensive(u, start) - log_det


def _log_defensive(u: Tensor, start: ChainStart) -> Tensor:
    usual, means = start.log_terms(u).logsumexp(1) + math.log(1 - _HEAVY_SHARE), start.means
    return usual.logaddexp(
        _heavy_tailed(means).log_prob(u - means.mean(0)) + math.log(_HEAVY_SHARE)
    )


def _heavy_tailed(means: Tensor) -> "_StudentT":
    return _StudentT((1 + means.var(0, correction=0)).sqrt())


class _StudentT(NamedTuple):
    """A multivariate t with ``_FREEDOM`` degrees, and a diagonal ``scale``."""

    scale: Tensor

    def sample(self, shape: tuple[int]) -> Tensor:
        radius = (Chi2(self.scale.new_tensor(_FREEDOM)).sample((*shape, 1)) / _FREEDOM).rsqrt()
        return self.scale * radius * torch.randn(*shape, len(self.scale), dtype=self.scale.dtype)

    def log_prob(self, x: Tensor) -> Tensor:
        size, distance = len(self.scale), (x / self.scale).square().sum(1)
        power = (_FREEDOM + size) / 2
        constant = (
            math.lgamma(power) - math.lgamma(_FREEDOM / 2) - size / 2 * math.log(_FREEDOM * math.pi)
        )
        return constant - self.scale.log().sum() - power * (distance / _FREEDOM).log1p()


def bridge(proposed: Tensor, exact: Tensor) -> Evidence:
    """From log p − log q at the guide's draws [n], and at the chains' [chains, draws]."""
    estimate = exact.median()
    for _ in range(200):
        above, below = (
            functional.logsigmoid(proposed - estimate),
            functional.logsigmoid(estimate - exact),
        )
        change = (
            above.logsumexp(0)
            - below.flatten().logsumexp(0)
            + math.log(exact.numel() / len(proposed))
        )
        estimate = estimate + change / 2
    # The chains are independent, so their own means carry their autocorrelation.
    by_chain = below.logsumexp(1) if len(below) > 1 else below[0]
    error = math.hypot(_relative_error(above), _relative_error(by_chain))
    return Evidence(float(estimate), error, "bridge")


def _relative_error(log_terms: Tensor) -> float:
    terms = log_terms.softmax(0)
    return float(terms.std() / terms.mean()) / math.sqrt(len(terms))
