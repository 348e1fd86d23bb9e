"""Every path keeps to its network's device. With a GPU these also run on it: see make gpu."""

from contextlib import nullcontext

import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import Adam
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, export, lift, load, predict, save, to_arviz
from pyro_empatch.deployment import one_pass
from pyro_empatch.diagnostics import diagnose
from pyro_empatch.network import Weighted
from pyro_empatch.prediction import Conformal, calibrate

from .accelerator import DEVICE, Accelerator, Generator
from .scenarios import classes, fit, retrofit, small_net

pytestmark = pytest.mark.filterwarnings("ignore")
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
CASES = {
    "default": ("categorical", {}, {}, {}),
    "options": (
        "categorical",
        {"class_weight": [1, 2, 3], "prior": dist.Laplace(0.0, 1.0)},
        {},
        {},
    ),
    "centred": ("bernoulli", {"prior_centre": "start"}, {"gains": None}, {}),
    "units": ("normal", {}, {"sigma": 0.01, "density": "mixture"}, {}),
    "bootstrap": ("student_t", {}, {"coupling": "joint"}, {"bootstrap": True, "anchor": True}),
    "loss": (nn.MSELoss(reduction="none"), {}, {}, {}),
}


@pytest.fixture(params=["pretended", CUDA])
def accelerator(request, monkeypatch):
    """The context in which the device exists, and the device."""
    if request.param == "cuda":
        return nullcontext(), torch.device("cuda")
    monkeypatch.setattr(torch, "Generator", Generator)
    return Accelerator(), DEVICE


def problem(case, device, rows=60):
    likelihood, lifting, guiding, fitting = CASES[case]
    x, labels = classes(rows)
    y = {"categorical": labels, "bernoulli": (x[:, :3] > 0).float()}.get(
        likelihood, 9 * x[:, :3] + 9
    )
    model = lift(small_net().to(device), likelihood, num_data=rows, **lifting)
    return (model, EnsemblePatchGuide(model, **guiding)), x, y, fitting


@pytest.mark.parametrize("case", CASES)
def test_a_fit_on_the_device_predicts_as_its_file_does_on_the_cpu(case, accelerator, tmp_path):
    context, device = accelerator
    with context:
        pair, x, y, options = problem(case, device)
        fit(*pair, (x, y), epochs=2, holdout=0.3, checkpoint=tmp_path / "run", **options)
        assert predict(*pair, x).unfamiliarity.device.type == device.type
        SVI(*pair, Adam({"lr": 1e-3}), Trace_ELBO()).step(x, y)
        if case != "loss":
            calibrate(*pair, (x, y))
        prediction = predict(*pair, x)
        assert prediction.mean.device.type == device.type
        assert_close(
            export(*pair)(x.to(device))[0].cpu(), prediction.mean.cpu(), atol=1e-3, rtol=1e-3
        )
        Conformal(prediction, y), to_arviz(*pair, x, y, num_samples=3, prior=True)
        diagnose(*pair, (x, y)) if case != "loss" else one_pass(*pair, (x, y))
        scores = evaluate(*pair, (x, y))
        save(tmp_path / "fit", *pair)
    load(tmp_path / "fit", *(on_cpu := problem(case, "cpu")[0]))
    assert evaluate(*on_cpu, (x, y))["nll"] == pytest.approx(scores["nll"], rel=0.02)


@pytest.mark.parametrize("case", CASES)
def test_a_step_neither_transfers_nor_waits(case, monkeypatch):
    monkeypatch.setattr(torch, "Generator", Generator)
    marks = []

    def watch(epoch):
        epoch.optimizer.register_step_post_hook(lambda *_: marks.append(len(mode.waits)))

    with Accelerator() as mode:
        pair, x, y, options = problem(case, DEVICE)
        data = x.to(DEVICE), Weighted(y.to(DEVICE), torch.ones(60, device=DEVICE))
        fit(*pair, data, epochs=2, batch_size=10, holdout=None, callbacks=[watch], **options)
    assert len(marks) == 6 and mode.waits
    assert not (waits := set(mode.waits[marks[0] : marks[-1]])), str(waits)


@pytest.mark.parametrize("sites", ["all", "output"])
@pytest.mark.parametrize("case", ["default", "units"])
def test_a_retrofit_on_the_device_predicts_as_its_file_does(case, sites, accelerator, tmp_path):
    context, device = accelerator
    with context:
        (model, _), x, y, _ = problem(case, device)
        pair = retrofit(model.net, CASES[case][0], (x, y), (x[:30], y[:30]), sites=sites)
        prediction = predict(*pair, x)
        assert prediction.unfamiliarity.device.type == prediction.mean.device.type == device.type
        served = export(*pair, unfamiliarity=True)(x.to(device))
        actual = [
            tensor.cpu()
            for tensor in (prediction.uncertainty, prediction.unfamiliarity, *served[1::2])
        ]
        save(tmp_path / "fit", *pair)
    load(tmp_path / "fit", *(on_cpu := problem(case, "cpu")[0]))
    expected = predict(*on_cpu, x)
    assert_close(actual, [expected.uncertainty, expected.unfamiliarity] * 2, atol=0.01, rtol=0.01)


def test_the_pretence_can_fail():
    with Accelerator(), pytest.raises(RuntimeError, match="on the CPU, or none"):
        torch.ones(2, device=DEVICE) + torch.ones(2)
