"""The step sizes keep a good start in noise, and leave a bad one."""

import pytest
import torch

from pyro_empatch.posterior.step_size import StepSizes

SIZE = 20


def descend(start, noise, steps, lr):
    """The root mean square error after Adam's steps on a quadratic whose curvature is 1."""
    state, point = StepSizes.start(torch.zeros(()), SIZE, False), torch.full((SIZE,), start)
    moves = torch.zeros(2, SIZE, requires_grad=True)
    optimizer = torch.optim.Adam([moves], lr)
    for _ in range(steps):
        moves.grad = state.note(torch.stack([point, 0 * point]) + noise * torch.randn(2, SIZE))
        optimizer.step()
        state, made = state.after(moves.detach())
        point = point + made[0]
        moves.detach().zero_()
    return point.square().mean().sqrt()


@pytest.mark.parametrize("lr", [0.01, 0.3])
def test_noise_does_not_spoil_an_exact_start(lr):
    assert descend(0.0, 5.0, 600, lr) < 0.05  # Adam alone would be 0.16 and 0.87 off.


def test_a_far_start_is_left_and_the_noise_is_averaged():
    assert descend(3000.0, 0.0, 300, 0.02) < 0.05
    assert descend(5.0, 3.0, 900, 0.05) < 2.5 * 3 / 900**0.5  # No method beats noise / √steps.


def test_one_huge_gradient_is_no_evidence():
    state = StepSizes.start(torch.zeros(()), SIZE, False)
    for step in range(60):
        state.note(torch.randn(2, SIZE) * (1e6 if step == 50 else 1))
        state, _ = state.after(torch.full((2, SIZE), 0.01))
    assert state.errors.max() < 0.002
