"""Whatever changes a loss or a prediction travels with the weights, and no work is lost."""

import copy

import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save
from pyro_empatch.prediction import calibrate
from pyro_empatch.training import DirectLoss, Snapshots

from ..scenarios import (
    assert_same,
    classes,
    classifier,
    fit,
    line,
    linear_model,
    plain_fit,
    small_net,
    state_of,
)


def pair(likelihood="categorical", net=None, **options):
    model = lift(net or small_net(), likelihood, num_data=40, **options)
    return model, EnsemblePatchGuide(model)


def through_a_file(source, target, folder):
    save(folder / "fit", *source)
    load(folder / "fit", *target)


def through_state_dicts(source, target, _):
    for old, new in zip(source, target, strict=True):
        new.load_state_dict(old.state_dict())


either_way = pytest.mark.parametrize("carry", [through_a_file, through_state_dicts])


@either_way
@pytest.mark.parametrize(
    "options",
    [
        {"prior_centre": "start", "prior_scale": 0.1},
        {"ignore_index": 0, "label_smoothing": 0.2, "class_weight": [1.0, 2, 3]},
    ],
)
def test_the_loss_and_the_scores_are_the_same_afterwards(carry, options, tmp_path):
    data, first, second = classes(), pair(**options), pair()
    fit(*first, data, epochs=5, lr=0.1)
    carry(first, second, tmp_path)
    assert evaluate(*first, data) == evaluate(*second, data)
    losses = []
    for model, guide in (first, second):
        torch.manual_seed(1)
        losses.append(DirectLoss(model.train(), guide)(*data))
    assert_close(*losses)


@either_way
def test_a_factor_for_each_output_travels(carry, tmp_path):
    x, y = torch.randn(40, 4), torch.randn(40, 3) * torch.tensor([1, 2, 3])
    first, second = pair("normal"), pair("normal")
    calibrate(*first, (x, y), coverage=0.8)
    carry(first, second, tmp_path)
    assert_close(predict(*first, x).noise, predict(*second, x).noise)


def with_relu():
    return nn.Sequential(*small_net()[:2], nn.ReLU(), nn.Linear(6, 3))


@either_way
@pytest.mark.parametrize(
    ("saved", "other", "words"),
    [
        ({"prior": dist.Laplace(0.0, 1.0)}, {}, "same prior="),
        ({"prior": dist.Laplace(0.0, 1.0)}, {"prior": dist.Laplace(0.0, 2.0)}, "same prior="),
        ({"likelihood": nn.MSELoss()}, {"likelihood": nn.L1Loss()}, "not the function"),
        (
            {"likelihood": lambda z: dist.Normal(z, 1.0)},
            {"likelihood": lambda z: dist.Normal(z, 2.0)},
            "not the function",
        ),
        ({}, {"net": with_relu()}, "was a Tanh"),
    ],
)
def test_what_cannot_be_stored_has_to_match(carry, saved, other, words, tmp_path):
    x, y = classes()
    plain_fit(*(first := pair(**saved)), (x, x[:, :3] if "likelihood" in saved else y), epochs=1)
    carry(first, pair(**saved), tmp_path)
    before = state_of(*(second := pair(**other)))
    with pytest.raises(ValueError, match=words):
        carry(first, second, tmp_path)
    assert_same(state_of(*second), before)


def test_save_replaces_neither_anothers_file_nor_the_network_that_a_patch_needs(tmp_path):
    fitted, path = classifier(), tmp_path / "weights"
    for write in (lambda: save_file(fitted[0].net.state_dict(), path), lambda: save(path, *fitted)):
        write()
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="another name"):
            save(path, *fitted, patch_only=True)
        assert path.read_bytes() == before
        path.unlink()


def test_a_checkpoint_of_another_model_is_refused_and_changes_nothing(tmp_path):
    def run(model, guide, data):
        plain_fit(model, guide, data, epochs=2, checkpoint=tmp_path / str(len(data[0].T)))

    def wider(x, y):
        linear_model(2 * x, y)

    class Doubled(nn.Sequential):
        def forward(self, x):
            return super().forward(2 * x)

    regression, labelled = line(), classes()
    run(linear_model, EnsemblePatchGuide.map(linear_model), regression)
    with pytest.raises(ValueError, match="another model"):
        run(wider, EnsemblePatchGuide.map(wider), regression)
    run(*pair(), labelled)
    before = state_of(*(other := pair(net=Doubled(*small_net()))))
    with pytest.raises(ValueError, match="another model"):
        run(*other, labelled)
    assert_same(state_of(*other), before)


def test_snapshots_of_one_of_pyros_guides_are_its_own_at_that_epoch():
    (x, y), model, snapshots, seen = classes(), pair()[0], Snapshots(), []

    def note(epoch):
        seen.append(copy.deepcopy(predict(epoch.model, epoch.guide, x).mean))

    fit(model, AutoNormal(model), (x, y), epochs=3, callbacks=[snapshots, note])
    assert_close([predict(*snapshot, x).mean for snapshot in snapshots.fits], seen)
