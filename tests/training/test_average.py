"""The average of the weights, in ``fit`` and in other loops, against one worked out by hand."""

import copy

import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift
from pyro_empatch.network import init_to_network
from pyro_empatch.training import averaging

from ..scenarios import classes, classifier, fit, line, linear_model, small_net


def by_hand(iterates):
    """Every fourth iterate, the nth of which counts n(n + 1) times."""
    kept = torch.stack(iterates[3::4])
    counts = torch.tensor([n * (n + 1.0) for n in range(1, len(kept) + 1)])
    return torch.tensordot(counts / counts.sum(), kept, 1)


def test_without_held_out_rows_fit_ends_midway_and_measures_batch_norm_there():
    (x, y), (model, guide), iterates = classes(), classifier(sigma=0, init_spread=0), []
    first = model.net[0]
    watch = [lambda _: iterates.append(first.weight.detach().clone())]
    history = fit(model, guide, (x, y), epochs=22, lr=0.1, holdout=None, callbacks=watch)
    assert history.averaged == 0.5
    assert_close(first.weight.detach(), (by_hand(iterates) + iterates[-1]) / 2)
    assert_close(model.net[1].running_mean, first(x).mean(0).detach())
    assert_close(model.net[1].running_var, first(x).var(0).detach())


def test_held_out_rows_choose_the_average_of_noisy_steps_and_the_last_of_slow_ones():
    def share(lr):
        model = lift(nn.Linear(3, 1), "normal", num_data=2000)
        options = {"epochs": 1, "batch_size": 4, "scheduler": None, "holdout": [line(4000)]}
        return fit(model, EnsemblePatchGuide.map(model), line(2000), lr=lr, average=True, **options)

    assert (share(0.2).averaged, share(0.001).averaged) == (1, 0)


@pytest.mark.parametrize("kind", ["ours", "AutoDelta"])
def test_one_line_gives_stock_svi_the_average(kind):
    (x, y), model, iterates = classes(), lift(small_net(), "categorical", num_data=40), []
    guide = EnsemblePatchGuide(model) if kind == "ours" else AutoDelta(model, init_to_network)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    with averaging(model, guide, (x, y)):
        for _ in range(22):
            svi.step(x, y)
            iterates.append(copy.deepcopy((model.net[0].weight.detach(), guide.median()["3.bias"])))
    weight, bias = (by_hand(list(series)) for series in zip(*iterates, strict=True))
    assert_close((model.net[0].weight, guide.median()["3.bias"]), (weight, bias))
    assert_close(model.net[3].bias, bias)
    assert_close(model.net[1].running_mean, model.net[0](x).mean(0))


def test_what_cannot_be_averaged_is_refused():
    with pytest.raises(ValueError, match="running statistics"), averaging(*classifier()):
        pytest.fail("The block ran.")
    with pytest.raises(TypeError, match="lifted or is an nn"):
        fit(linear_model, EnsemblePatchGuide(linear_model), line(), epochs=1, average=True)


def test_free_components_that_take_turns_keep_the_cosine_and_their_last_weights():
    data, states = classes(), []
    for options in ({}, {"average": False, "scheduler": "cosine"}):
        torch.manual_seed(0)
        model = lift(nn.Linear(data[0].shape[1], 3), "categorical", num_data=len(data[0]))
        guide = EnsemblePatchGuide(model, coupling="joint")
        fit(model, guide, data, epochs=12, batch_size=20, holdout=None, progress=False, **options)
        states.append(guide.components())
    torch.testing.assert_close(*states)
