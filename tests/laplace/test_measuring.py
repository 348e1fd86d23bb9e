"""Bands that widen after ``fit``, and ``Prediction.unfamiliarity``."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from scipy import stats
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import pyro_empatch as ep
from pyro_empatch import EnsemblePatchGuide, export, lift, predict
from pyro_empatch.deployment import one_pass
from pyro_empatch.diagnostics import unfamiliar_auroc
from pyro_empatch.prediction import calibrate
from pyro_empatch.training import measure_doubt

from ..scenarios import assert_same, classes, fit, retrofit, small_net, trained, two_clusters

FAR = torch.tensor([[0.0], [-4], [4]])


def curve_pair(**options):
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    model = lift(net, "normal", num_data=100)
    return model, EnsemblePatchGuide(model, **options)


def fitted(kind):
    """A pair, and what gives more of its rows."""
    rows = classes if "classifier" in kind else two_clusters
    data, held = rows(100), rows(500)
    if kind == "retrofit classifier":
        return retrofit(trained(small_net(), *data, 60), "categorical", data, held), rows
    if kind == "retrofit regression":
        net = trained(small_net(nn.LayerNorm, 1, 1), *data, 60, "normal")
        return retrofit(net, "normal", data, held), rows
    model, guide = curve_pair()
    if "classifier" in kind:
        guide = EnsemblePatchGuide(model := lift(small_net(), "categorical", num_data=100))
    fit(model, guide, data, epochs=20, holdout=held)
    return (model, guide), rows


KINDS = ["retrofit classifier", "retrofit regression", "fit classifier", "fit regression"]


def outputs(prediction):
    names = "mean", "uncertainty", "disagreement", "unfamiliarity"
    return tuple(getattr(prediction, name) for name in names)


@pytest.mark.parametrize("held", [True, False])
def test_fit_widens_the_band_away_from_the_data_and_moves_no_mean(held):
    pair, data, (x, y) = curve_pair(), two_clusters(100), two_clusters(1000)
    plain, options = copy.deepcopy(pair), {"holdout": two_clusters(100) if held else None}
    for candidate, doubt in ((pair, True), (plain, False)):
        torch.manual_seed(1)
        fit(*candidate, data, epochs=250, doubt=doubt, **options)
    widened, before = predict(*pair, x), predict(*plain, x)
    assert_same(widened.mean, before.mean)
    assert widened.log_prob(y).mean() > before.log_prob(y).mean() - 0.03
    usual = widened.uncertainty.sqrt().mean()
    assert (predict(*pair, FAR).uncertainty.sqrt() / usual > torch.tensor([2, 4, 4])).all()
    assert (predict(*plain, FAR).uncertainty.sqrt() / usual < 2).all()
    draws, far = predict(*pair, FAR).sample(4000), predict(*pair, FAR)
    assert_close(draws.var(0), far.uncertainty, rtol=0.1, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_unfamiliarity_is_uniform_on_familiar_rows_and_high_on_others(kind):
    pair, rows = fitted(kind)
    usual = predict(*pair, x := rows(2000)[0])
    assert stats.kstest(usual.unfamiliarity, "uniform").statistic < 0.08
    assert 0.02 < (usual.unfamiliarity > 0.95).float().mean() < 0.085
    strange = predict(*pair, 8 * x + 30)
    assert unfamiliar_auroc(usual, strange, by="unfamiliarity") > 0.9
    assert usual.unfamiliarity.min() >= 0 and strange.unfamiliarity.max() <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_unfamiliarity_depends_on_the_row_alone(kind):
    pair, rows = fitted(kind)
    x, y = rows(30)
    expected = predict(*pair, x).unfamiliarity
    calibrate(*pair, (x, y))
    loader = DataLoader(TensorDataset(x, y), 7)
    for prediction in (
        predict(*pair, loader),
        predict(*pair, x, num_samples=3, seed=4, batch_size=1),
    ):
        assert_close(prediction.unfamiliarity, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_doubt_travels(kind, tmp_path):
    pair, rows = fitted(kind)
    expected = outputs(predict(*pair, x := 1.5 * rows(20)[0]))
    ep.save(tmp_path / "fit", *pair)
    ep.load(tmp_path / "fit", *(loaded := fitted(kind)[0]))
    restored = fitted(kind)[0]
    for source, target in zip(pair, restored, strict=True):
        target.load_state_dict(source.state_dict())
    for twin in (loaded, restored, pickle.loads(pickle.dumps(pair))):
        assert_same(outputs(predict(*twin, x)), expected)
    served, margin = export(*pair, unfamiliarity=True), {"atol": 2e-3, "rtol": 2e-3}
    assert_close(export(*pair)(x), expected[:3], **margin)
    with ThreadPoolExecutor(3) as pool:
        for answer in pool.map(served, [x] * 6):
            assert_close(answer, expected, **margin)
    assert_close(copy.deepcopy(served).double()(x.double()), expected, check_dtype=False, **margin)
    single = predict(*one_pass(*pair, rows(500)), x)
    assert stats.spearmanr(single.unfamiliarity, expected[3]).statistic > 0.7
    doubled = predict(loaded[0].double(), loaded[1].double(), x)
    assert_close(outputs(doubled), expected, check_dtype=False, **margin)


def test_an_exported_band_has_the_gradient_of_finite_differences(double):
    served, x = export(*fitted("fit regression")[0]), FAR.double().requires_grad_()
    slope = (served(x.detach() + 1e-6)[1] - served(x.detach() - 1e-6)[1]) / 2e-6
    assert_close(torch.autograd.grad(served(x)[1].sum(), x)[0][:, 0], slope, rtol=1e-4, atol=1e-7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_it_can_be_traced_compiled_and_run_as_onnx(kind):
    pair, rows = fitted(kind)
    served, x = export(*pair, unfamiliarity=True), 1.5 * rows(9)[0]
    program = torch.export.export(served, (x[:2],), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.compiler.reset()
    compiled = torch.compile(served, backend="eager", fullgraph=True)
    for run in (program.module(), torch.onnx.export(program, verbose=False), compiled):
        for some in (x, x[:1]):
            assert_close(tuple(run(some)), outputs(predict(*pair, some)), atol=3e-3, rtol=3e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_student_t_can_be_traced():
    pair = retrofit(small_net(nn.Identity, 1, 1), "student_t", two_clusters(40))
    program = torch.export.export(export(*pair), (FAR,))
    assert_close(program.module()(FAR)[1], predict(*pair, FAR).uncertainty, rtol=1e-3, atol=0)


def test_a_fit_without_reference_rows_says_what_to_call():
    pair, data = curve_pair(), two_clusters(100)
    fit(*pair, data, epochs=2, holdout=None, doubt=False)
    for ask in (
        lambda: predict(*pair, FAR).unfamiliarity,
        lambda: export(*pair, unfamiliarity=True),
    ):
        with pytest.raises(ValueError, match=r"measure_doubt\(model, guide, data"):
            ask()
    measure_doubt(*pair, data, two_clusters(50))
    assert predict(*pair, FAR).unfamiliarity[1:].min() > 0.95
    for _ in range(3):  # Further training outdates it.
        SVI(*pair, Adam({"lr": 0.01}), Trace_ELBO()).step(*data)
    with pytest.raises(ValueError, match="measure_doubt"):
        predict(*pair, FAR).unfamiliarity  # noqa: B018


@pytest.mark.parametrize("max_rows", [256, 2048])
def test_a_sample_of_many_rows_leaves_the_band_on_the_data_as_it_was(max_rows):
    model, guide = curve_pair()
    model.num_data, x = 20_000, two_clusters(1000)[0]
    fit(model, guide, data := two_clusters(20_000), epochs=2, holdout=None, doubt=False)
    before = predict(model, guide, x).uncertainty.sqrt().mean()
    measure_doubt(model, guide, data, max_rows=max_rows)
    assert_close(predict(model, guide, x).uncertainty.sqrt().mean(), before, rtol=0.02, atol=0)
    with pytest.raises(ValueError, match="max_rows must be a whole number"):
        measure_doubt(model, guide, data, max_rows=0)


def test_a_classifiers_unfamiliarity_takes_no_pass_of_its_own():
    (pair, rows), calls = fitted("fit classifier"), []
    pair[0].net[0].register_forward_hook(lambda *_: calls.append(1))
    assert predict(*pair, rows(9)[0]).unfamiliarity.shape == (9,) and len(calls) == 5


def test_guides_that_share_a_network_keep_their_own_doubt():
    (model, guide), data = curve_pair(), two_clusters(100)
    fit(model, guide, data, epochs=5, holdout=None)
    expected = outputs(predict(model, guide, FAR))
    fit(model, point := EnsemblePatchGuide.map(model), data, epochs=5)
    assert not predict(model, point, FAR).disagreement.any()
    other = retrofit(model.net, "normal", data)
    before = outputs(predict(*other, FAR))
    assert_same(outputs(predict(model, guide, FAR)), expected)
    fit(model, guide, data, epochs=1, holdout=None)
    assert_same(outputs(predict(*other, FAR)), before)
