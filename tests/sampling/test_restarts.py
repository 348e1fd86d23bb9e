"""What becomes of the draws so far when trajectories diverge."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from pyro_empatch.sampling import sampler
from pyro_empatch.sampling.convergence import Convergence
from pyro_empatch.sampling.kernel import Transition
from pyro_empatch.sampling.potential import Position


@pytest.mark.parametrize(
    ("divergences", "retunings", "kept"),
    [(3, [], range(100)), (4, [True], range(170)), (5, [True], range(100, 200))],
)
def test_draws_are_kept_only_just_over_the_limit(monkeypatch, divergences, retunings, kept):
    """Of the first 1,600 trajectories, these are 0.19%, 0.25% and 0.31%."""
    numbers, retuned, zeros = itertools.count(), [], torch.zeros(16, 1)

    def kernel(tuning, position):
        number = next(numbers)
        diverging = (torch.arange(16) == 0) & (number < divergences)
        return Transition(position._replace(latents=zeros + number), {"diverging": diverging})

    def adapt(kernel, tuning, draws, diverged=False):
        retuned.append(diverged)
        return tuning, draws[-1].position

    perfect = Convergence(*torch.tensor([[1], [math.inf], [math.inf]]))
    monkeypatch.setattr(sampler, "adapt", adapt)
    monkeypatch.setattr(sampler, "worst_convergence", lambda draws, ess: perfect)
    tuning, position = SimpleNamespace(max_steps=1), Position(zeros, zeros[:, 0], zeros, zeros)
    run = sampler.draw_until_converged(kernel, tuning, position, 1600, 100_000, lambda _: None)
    assert retuned == retunings and run.latents[0, :, 0].tolist() == list(kept)
    assert sampler.share_diverged(run.transitions) <= sampler.MOST_DIVERGENT
