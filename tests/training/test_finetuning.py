"""A pretrained network ends with one pass over the rows that ``fit`` held out."""

import copy
from collections import Counter

import pytest
import torch

from models import mlp
from pyro_empatch import EnsemblePatchGuide, lift, predict
from pyro_empatch.training import measure_doubt

from ..scenarios import classes, fit, trained


def fine_tuned(net, data, **options):
    """The pair, its history, and how often each row was trained on."""
    counts = Counter()
    net.register_forward_pre_hook(
        lambda _, args: counts.update(
            args[0][:, 0].tolist() if net.training and torch.is_grad_enabled() else ()
        )
    )
    model = lift(net, "categorical", num_data=len(data[1]))
    history = fit(model, guide := EnsemblePatchGuide(model), data, epochs=3, lr=1e-3, **options)
    return model, guide, history, counts


@pytest.fixture
def pretrained():
    return trained(mlp(4, 32, 32, 3), *classes(300), 150).train()


def test_each_held_out_row_is_trained_on_once_and_no_choice_changes(pretrained):
    data, twin = classes(600), copy.deepcopy(pretrained)
    torch.manual_seed(1)
    model, _, history, counts = fine_tuned(pretrained, data, batch_size=20)
    assert Counter(counts.values()) == {1: 60, 3: 480, 4: 60}
    assert history.held_out == 60 and "trained once on the held-out rows" in history.summary
    torch.manual_seed(1)
    other, *_ = fine_tuned(twin, data, batch_size=20, holdout=0.1)
    assert model.likelihood.temperature == other.likelihood.temperature
    assert not torch.equal(twin[1].weight, pretrained[1].weight)


@pytest.mark.parametrize("share", [False, True])
def test_rows_given_as_holdout_are_never_trained_on(pretrained, share):
    *_, counts = fine_tuned(pretrained, classes(600), holdout=0.1 if share else classes(60))
    assert Counter(counts.values()) == {3: 540 if share else 600}


def test_a_network_trained_from_scratch_has_no_such_pass():
    *_, counts = fine_tuned(mlp(4, 32, 32, 3), classes(600))
    assert Counter(counts.values()) == {3: 540}


def test_the_doubt_is_that_of_the_last_weights(pretrained):
    model, guide, *_ = fine_tuned(pretrained, data := classes(4000), batch_size=32)
    order = torch.randperm(4000, generator=torch.Generator().manual_seed(0))
    held, kept = (tuple(t[rows.sort().values] for t in data) for rows in order.tensor_split([189]))
    before = predict(model, guide, data[0]).unfamiliarity
    measure_doubt(model, guide, kept, held, max_rows=600)
    assert (predict(model, guide, data[0]).unfamiliarity - before).abs().mean() < 1e-4
    alarms = (predict(model, guide, classes(4000)[0]).unfamiliarity > 0.9).float().mean()
    assert alarms.item() == pytest.approx(0.1, abs=0.05)
