"""``Refitter``: a row's exact leave-one-out density, from chains on the other rows."""

import math
from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from ..posterior.joint import LogJoint, Values
from .evidence import Evidence, bridge, evidence_of
from .proposal import Proposal
from .running import run_chains

_ESS, _MOST_DRAWS = 800, 40_000
_USABLE_ERROR = 0.1
"""A bridge between the two posteriors with a larger standard error has too little overlap."""


class Refitter:
    """Leaves rows out of the ``joint``, and starts each refit at the ``proposal``'s draws."""

    def __init__(self, proposal: Proposal, joint: LogJoint) -> None:
        self.proposal, self.joint = proposal, joint

    def left_out(self, term: Callable[[Values], Tensor], at_the_fit: Tensor) -> Evidence:
        """log p(row | the other rows), which is the ratio of the evidence with and without it.

        Bridge sampling finds that from the row's ``term`` under both posteriors. ``at_the_fit`` is
        that term [chains, draws]. If an outlier puts them far apart, each evidence is found by
        itself. The error is infinite where chains have not converged.
        """
        others, start = self.proposal.start(self.joint.without(term), "rough")
        run, problem = run_chains(others, start, _ESS, None, _MOST_DRAWS, False)
        points, whole = run.latents.flatten(0, 1), self.joint.centred_on(others.centre)
        at_the_refit = whole(points, grad=False).log_prob - others(points, grad=False).log_prob
        bridged = _unless(problem, bridge(at_the_refit, at_the_fit))
        if bridged.se <= _USABLE_ERROR:
            return bridged
        with_it, without = self._whole_evidence, self._evidence(self.joint.without(term))
        error = math.hypot(with_it.se, without.se)
        ratio = Evidence(with_it.estimate - without.estimate, error, without.method)
        return bridged if bridged.se < ratio.se else ratio

    @cached_property
    def _whole_evidence(self) -> Evidence:
        return self._evidence(self.joint)

    def _evidence(self, joint: LogJoint) -> Evidence:
        evidence, problem = evidence_of(*self.proposal.start(joint, "full"))
        return _unless(problem, evidence)


def _unless(problem: str | None, evidence: Evidence) -> Evidence:
    return evidence if problem is None else evidence._replace(se=math.inf)
