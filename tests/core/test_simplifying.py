"""A recorded function, which is simplified, beside the function itself."""

import pytest
import torch

from pyro_empatch._core.foreign import recording

ROWS, BACKWARDS = torch.tensor([2, 0, 2, 1]), torch.tensor([-1, 0])


def filled(x):
    level = torch.zeros_like(x)
    first = level[:, 0]
    level[:, 0] = x[:, 1]
    return level * first[:, None]


FUNCTIONS = {
    "neutral operands": lambda x: (1 * x + torch.zeros(2, 1, 1) - 0) ** 1 / 1 + (0 - x) / (1 / x),
    "other types": lambda x: (x > 1) * 1 + (x.long() + 0.5) + x.long() / 2 + (x.double() * 1).sin(),
    "repeated axes": lambda x: x[:, :1].expand(5, 4).lgamma() * x[:1, :1].expand(5, 4) + x[0, 0],
    "indices": lambda x: x[:, ROWS].square().sum(1) + x[:, BACKWARDS].prod(1) + x[ROWS].sum(),
    "views": lambda x: x[:3].T * x[:3] + x[1:4] + x.view(3, 5)[:, :3],
    "in place": lambda x: (x * 2).add_(x).exp_().log() + (x * 2),
    "in place, through a view": filled,
    "constants shaped alike": lambda x: x.where(x > 1, torch.ones_like(x)) + x.new_full((3,), 2.0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_record_gives_the_functions_value_and_gradient_at_other_points(name):
    def both(x):
        value = FUNCTIONS[name](x := x.detach().requires_grad_())
        return value.detach(), *torch.autograd.grad(value.square().sum(), x)

    replay = recording(both, torch.ones(5, 3))
    for x in 0.5 + 2 * torch.rand(2, 5, 3):
        torch.testing.assert_close(tuple(replay(x)), both(x))
