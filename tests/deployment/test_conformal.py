"""Conformal sets and intervals, in a file of their own and in a served module."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyro_empatch import export, load, predict, save
from pyro_empatch.prediction import Conformal

from ..scenarios import retrofit

TARGETS = {
    "categorical": lambda f: torch.distributions.Categorical(logits=f).sample(),
    "bernoulli": lambda f: f.sigmoid().bernoulli(),
    "normal": lambda f: f + torch.randn_like(f) * torch.tensor([0.1, 1, 3]),
    "poisson": lambda f: torch.poisson(f.exp()),
}


def calibrated(likelihood, **options):
    """A retrofit of the true network, its ``Conformal``, and new rows."""
    net, x = nn.Linear(4, 3), 2 * torch.randn(2400, 4)
    y = TARGETS[likelihood](net(x).detach())
    pair = retrofit(net, likelihood, (x[:200], y[:200]), (x[200:400], y[200:400]))
    conformal = Conformal(predict(*pair, x[400:900]), y[400:900], **options)
    return pair, conformal, x[900:], y[900:]


def promised(conformal, prediction, prob):
    if conformal.rule.has_classes:
        return {"sets": conformal.sets(prediction, prob)}
    return dict(zip(("lower", "upper"), conformal.interval(prediction, prob), strict=True))


@pytest.mark.parametrize("likelihood", TARGETS)
def test_the_served_module_and_a_loaded_file_give_the_same_sets_or_intervals(likelihood, tmp_path):
    pair, conformal, x, _ = calibrated(likelihood, by_class=likelihood == "categorical")
    expected = promised(conformal, prediction := predict(*pair, x[:50]), 0.8)
    conformal.save(tmp_path / "sets")
    assert_close(promised(loaded := Conformal.load(tmp_path / "sets"), prediction, 0.8), expected)
    served = export(*pair, conformal=loaded, prob=0.8)
    outputs = dict(zip(served.output_names, served(x[:50]), strict=True))
    assert_close({name: outputs[name] for name in expected}, expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("likelihood", TARGETS)
def test_an_onnx_file_has_named_outputs_for_any_number_of_rows(likelihood, tmp_path):
    pair, conformal, x, _ = calibrated(likelihood, allow_empty=False)
    export(*pair, unfamiliarity=True, conformal=conformal).save_onnx(
        tmp_path / "served.onnx", x[:2]
    )
    session = onnxruntime.InferenceSession(tmp_path / "served.onnx")
    for rows in x[:1], x[:30]:
        prediction = predict(*pair, rows)
        expected = promised(conformal, prediction, 0.9)
        expected |= {name: getattr(prediction, name) for name in ("mean", "unfamiliarity")}
        outputs = session.run(list(expected), {session.get_inputs()[0].name: rows.numpy()})
        assert_close([*map(torch.from_numpy, outputs)], [*expected.values()], atol=2e-4, rtol=1e-4)


def test_the_threshold_is_the_least_probability_in_a_set_and_empty_sets_can_be_ruled_out():
    pair, conformal, x, y = calibrated("categorical")
    sets = conformal.sets(prediction := predict(*pair, x), 0.3)
    assert sets.equal(prediction.mean >= conformal.thresholds(0.3)) and not sets.any(1).all()
    filled = Conformal(prediction, y, allow_empty=False).sets(prediction, 0.3)
    assert filled.equal(nn.functional.one_hot(prediction.mean.argmax(1)).bool())


def test_intervals_of_counts_are_whole_numbers_from_zero_and_cover_what_the_wider_ones_do():
    pair, conformal, x, y = calibrated("poisson")
    lower, upper = conformal.interval(prediction := predict(*pair, x))
    reach = conformal.thresholds() * prediction.uncertainty.sqrt()
    assert (prediction.mean - reach).min() < 0 == lower.min() and not (lower % 1 + upper % 1).any()
    assert ((lower <= y) & (y <= upper))[(y - prediction.mean).abs() <= reach].all()


def test_groups_are_saved_and_one_kind_of_file_never_replaces_another(tmp_path):
    pair, _, x, y = calibrated("normal")
    prediction, groups = predict(*pair, x), ["north", "south"] * 750
    (conformal := Conformal(prediction, y, groups=groups)).save(tmp_path / "sets")
    loaded = Conformal.load(tmp_path / "sets")
    assert_close(*(c.interval(prediction, groups=groups) for c in (loaded, conformal)))
    save(tmp_path / "fit", *pair)
    with pytest.raises(FileExistsError, match="holds a saved fit"):
        conformal.save(tmp_path / "fit")
    with pytest.raises(ValueError, match=r"Conformal\.load"):
        load(tmp_path / "sets", *pair)
    with pytest.raises(ValueError, match="groups"):
        export(*pair, conformal=conformal)
