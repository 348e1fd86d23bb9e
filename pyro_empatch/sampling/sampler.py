"""Warm chains up, and run them until every latent has enough effective draws."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._family.whitened import WhitenedComponents
from .._program.joint import LogJoint
from ..guide.posterior.mixture import Approximation
from .adaptation import LONGEST, JumpMeter, fitted_map, unit_map
from .convergence import Convergence, convergence
from .kernel import Jumper, Metric, Transition, hamiltonian
from .potential import recorded_potential

_WINDOWS, _MEASURED, _FIRST_LENGTH = (10, 15, 20), 6, 12
_USUAL_LENGTH = 16
"""Where trajectories are longer than this, the most draws are fewer in proportion."""
_ACCEPTANCE, _RETUNINGS = 0.85, 3
_SLOW = 16
"""Chains are slow if they need so many draws for each effective one."""
_USUAL_CHAINS, _FEWEST_CHAINS, _COSTLY_BYTES = 16, 4, 2**20
_MOST_SCALARS, _FEWEST_DRAWS = 2**26, 30
MOST_DIVERGENT = 0.002


class Sampler:
    """Chains in the coordinates of a posterior guide. ``draws`` holds each step that is kept."""

    def __init__(self, joint: LogJoint, components: WhitenedComponents, count: int | None) -> None:
        whitening, means = components.on_the_cpu()
        cheap = joint.vectorised and joint.bytes_a_point < _COSTLY_BYTES
        self.count = count or (_USUAL_CHAINS if cheap else _FEWEST_CHAINS)
        self.guide, self.pooling = Approximation(whitening.affine, means), whitening.pooling
        # The components come in the order of their modes, so each mode gets its share of chains.
        picks = ((torch.arange(self.count) + 0.5) * len(means) / self.count).long()
        starts = [
            whitening.affine(means[picks] + torch.randn_like(means[picks]) * size)
            for size in (1, 1, 0.3, 0)
        ]
        self.potential = recorded_potential(joint, self.pooling, torch.stack(starts[:2]))
        self.position = self.potential(starts[0])
        for other in starts[1:]:
            self.position = self.position.where(
                self.position.log_prob.isfinite(), self.potential(other)
            )
        if not self.position.log_prob.isfinite().all():
            raise FloatingPointError(
                "The model has no density at the guide's centre. Fit the guide again."
            )
        self.metric = Metric(whitening.affine, unit_map(means.shape[1]))
        self.step, self.length = means.shape[1] ** -0.25, _FIRST_LENGTH
        self.jump = Jumper(self.potential, self.guide)
        self.acceptance, self.jumps = _ACCEPTANCE, True
        self.draws: list[Transition] = []
        self.on_step: Callable[[], object] = lambda: None

    def advance(self, length: int | None = None, meter: JumpMeter | None = None) -> Transition:
        """One transition. A few chains take a much smaller step, which gets into narrow places."""
        factors = (torch.rand(self.count, 1, dtype=torch.float64) - 0.7).mul(0.8).exp()
        step = self.step * factors / (1 + 3 * (torch.rand_like(factors) < 0.1))
        length = length or int(torch.randint(1, self.length + 1, ()))
        if self.jumps:
            self.position, accepted = self.jump(self.position)
        watch = None if meter is None else meter.watcher(self.position)
        found = hamiltonian(self.potential, self.metric, self.position, step, length, watch)
        self.position = found.position
        found.stats["jumped"] = (
            accepted if self.jumps else torch.zeros(self.count, dtype=torch.bool)
        )
        self.on_step()
        return found

    def tune_step(self, count: int) -> list[Transition]:
        """So many transitions, between which the step follows the chains' mean acceptance."""
        found = []
        for number in range(count):
            found.append(self.advance())
            miss = float(found[-1].stats["acceptance_rate"].mean()) - self.acceptance
            push = min(max(miss * 0.15 / (1 - self.acceptance), -0.4), 0.3)
            self.step *= math.exp(push * 3 / (1 + number / 3) ** 0.7)
        return found

    def warm_up(self) -> None:
        stretch, seen = (
            round((_USUAL_CHAINS / min(self.count, _USUAL_CHAINS)) ** 0.5),
            list[Transition](),
        )
        for window in _WINDOWS:
            seen = seen[len(seen) // 2 :] + self.tune_step(window * stretch)[window // 4 :]
            self.adapt(seen, last=window == _WINDOWS[-1])

    def adapt(self, seen: Sequence[Transition], *, last: bool = True) -> None:
        """Fit the coordinates to these draws, and ``last`` the step and the length to those."""
        some = seen[:: len(seen) // 200 + 1]
        y, _, grad, latents = map(torch.cat, zip(*(each.position for each in some), strict=True))
        self.jumps = self.jump.spans_modes or bool(_stat(seen, "jumped").double().mean() > 0.15)
        guide = self.metric.guide
        u = guide.invert(y)
        self.metric = Metric(guide, fitted_map(u, guide.pull(grad)))
        if last:
            self.tune_step(10)
        moves = self.metric.adapted.invert(u - u.mean(0))
        widest = float(torch.svd_lowrank(moves, min(4, u.shape[1]))[1][0]) / len(u) ** 0.5
        widest /= 1 + (u.shape[1] / len(u)) ** 0.5  # Chance alone makes some direction that wide.
        self.length = min(math.ceil(math.pi * max(widest, 1) / self.step), LONGEST if last else 32)
        if last:
            meter = JumpMeter(latents, longest := min(2 * self.length, LONGEST))
            for _ in range(_MEASURED):
                self.advance(longest, meter)
            self.length = meter.best_length()
            self.tune_step(10)

    def run(self, ess: int, most: int, report: Callable[[Convergence], object]) -> None:
        """Draw until ``shortfall`` is at most 1, or there are ``most`` draws in all.

        Chains that diverge or mix slowly are tuned again on their draws so far, and start afresh.
        """
        most = min(most, _MOST_SCALARS // self.position.y.shape[1]) // self.count
        most = max(most, 4)
        budget = _USUAL_LENGTH * most
        wanted, retunings = max(2 * ess // self.count, _FEWEST_DRAWS), 0
        self.warm_up()
        while len(self.draws) < most:
            most = min(most, max(budget // self.length, _FEWEST_DRAWS))
            for _ in range(min(wanted, most) - len(self.draws)):
                self.draws.append(self.advance())
            report(measured := convergence(self.latents()))
            short, done = shortfall(measured, ess), len(self.draws)
            diverges = _stat(self.draws, "diverging").double().mean() > MOST_DIVERGENT
            slow = done * short > _SLOW * ess / self.count * 2**retunings
            if retunings < _RETUNINGS and done < most and (diverges or slow):
                self.acceptance += (1 - self.acceptance) * 0.6 * bool(diverges)
                self.adapt(self.draws)
                self.draws, wanted, retunings = [], done * (1 + slow), retunings + 1
            elif short <= 1:
                return
            else:
                wanted = math.ceil(done * min(max(short, 1.15), 1.7))

    def latents(self) -> Tensor:
        """The unconstrained draws, [chains, draws, D]."""
        return torch.stack([each.position.latents for each in self.draws], 1)

    def stats(self) -> dict[str, Tensor]:
        return {name: _stat(self.draws, name) for name in self.draws[0].stats}


def _stat(transitions: Sequence[Transition], name: str) -> Tensor:
    return torch.stack([each.stats[name] for each in transitions], 1)


def shortfall(measured: Convergence, ess: int) -> float:
    """About how many times as many draws are needed. Up to 1, the chains have converged.

    R-hat has to be 1.01, or 1.05 where under 1,000 effective draws are wanted.
    """
    excess = (float(measured.r_hat.max()) - 1) / (0.01 if ess >= 1000 else 0.05)
    return max(excess, ess / max(float(measured.bulk.minimum(2 * measured.tail).min()), 1))
