"""Curved ridges, and the trajectories that follow them."""

import itertools

import pytest
import torch

from pyro_empatch.posterior.gaussian import narrow
from pyro_empatch.posterior.whitening import Affine
from pyro_empatch.sampling.bend import Bend, bent, find_bend, hindered, straightened
from pyro_empatch.sampling.kernel import leapfrog
from pyro_empatch.sampling.mass_matrix import MassMatrix
from pyro_empatch.sampling.potential import Position


def banana(y):
    y = y.detach().requires_grad_()
    log_prob = -(y[:, 0] ** 2 + (y[:, 1] - y[:, 0] ** 2) ** 2 / 0.09 + y[:, 2] ** 2) / 2
    return Position(y.detach(), log_prob.detach(), *torch.autograd.grad(log_prob.sum(), y), y)


def random_bend(scalar):
    curves = 0.2 * torch.randn(4, 3).double().index_fill(1, torch.tensor(scalar), 0)
    return Bend(scalar, torch.tensor(0.2), torch.tensor(0.8), curves)


def test_straightening_undoes_the_bends_and_pulls_the_gradient_as_autograd_does():
    bends, x = [random_bend(0), random_bend(2)], torch.randn(5, 3).double().requires_grad_()
    y, gradient = bent(bends, x), torch.randn(5, 3).double()
    expected = x.detach(), *torch.autograd.grad(y, x, gradient)
    torch.testing.assert_close(straightened(bends, y.detach(), gradient), expected)


def test_a_bend_is_found_where_there_is_one_and_nowhere_else():
    y = torch.randn(2000, 3).double() * torch.tensor([1, 0.3, 1])
    y[:, 1] += y[:, 0] ** 2
    grad, variances = banana(y).grad, torch.tensor([1, 0.09, 1])
    x, _ = straightened([find_bend(0, y, grad, variances.mul)], y, grad)
    assert float(x[:, 1].std()) == pytest.approx(0.3, abs=0.15)
    assert find_bend(2, y, grad, variances.mul) is None
    assert sorted(hindered(y, grad)) == [0, 1]


def test_a_parabola_is_straightened_far_into_its_tails():
    y = torch.randn(2000, 3).double() * torch.tensor([1, 0.3, 1])
    y[:, 1] += y[:, 0] ** 2
    bend = find_bend(0, y, banana(y).grad, torch.tensor([1, 0.09, 1]).mul)
    ridge = torch.tensor([[t, t * t, 0] for t in (-4, 0, 4)]).double()
    x, _ = straightened([bend], ridge, ridge)
    assert float(x[:, 1].diff(n=2).abs()) < 0.6


@pytest.mark.parametrize("is_dense", [True, False])
def test_a_trajectory_keeps_its_energy(is_dense):
    zero, basis = torch.zeros(3).double(), torch.linalg.qr(torch.randn(3, 2).double()).Q
    stretch = torch.tensor([[1.5, 0.3], [0.0, 0.6]]).double()
    guide = narrow(zero, 0.5) if is_dense else Affine(zero, zero + 0.5, stretch.T, basis)
    mass_matrix = MassMatrix(guide, Affine(zero, zero + 0.7, stretch, basis), (random_bend(0),))
    start, momentum = banana(0.3 * torch.randn(4, 3).double()), torch.randn(4, 3).double()
    points = leapfrog(banana, mass_matrix, start, momentum, torch.full((4, 1), 0.005).double())
    *_, (end, energy) = itertools.islice(points, 200)
    assert (end.y - start.y).norm(dim=1).mean() > 0.2
    assert energy == pytest.approx(momentum.square().sum(1) / 2 - start.log_prob, abs=0.002)
