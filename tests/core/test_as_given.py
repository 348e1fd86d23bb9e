"""Data reach a model or a network as they were given, or are refused by name."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict, sample, to_arviz
from pyro_empatch.prediction import Conformal

from ..scenarios import exact_posterior, fit, line, linear_model, posterior


class Prepared(nn.Module):
    def __init__(self, prepare, width):
        super().__init__()
        self.prepare, self.head = prepare, nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.prepare(x))


def point(net):
    model = lift(net.eval(), "categorical", num_data=9)
    return model, EnsemblePatchGuide.map(model)


@pytest.mark.parametrize(
    ("prepare", "width", "dtype"),
    [
        (lambda x: x if x.is_floating_point() else x / 255, 4, torch.uint8),
        (lambda x: x if x.is_floating_point() else x / 2**15, 4, torch.int16),
        (lambda x: functional.one_hot(x, 9).flatten(1).float(), 36, torch.long),
    ],
)
def test_a_network_that_takes_whole_numbers_gets_them(prepare, width, dtype):
    net, x = Prepared(prepare, width), torch.randint(9, (7, 4), dtype=dtype)
    for given in (x, x.numpy()):
        assert_close(predict(*point(net), given).mean, net(x).softmax(1))


def test_a_network_that_needs_floats_gets_those():
    net, x = Prepared(nn.Identity(), 4), torch.randint(9, (7, 4))
    assert_close(predict(*point(net), x.numpy()).mean, net(x.float()).softmax(1))


def test_a_vector_of_rows_is_not_taken_for_one_row():
    net, x = Prepared(lambda t: (t[:, None] * torch.arange(32)).sin(), 32), torch.randn(32)
    assert_close(predict(*point(net), x).mean, net(x).softmax(1))


def test_an_encoder_decoder_that_shifts_its_own_labels_needs_no_start_token():
    transformers = pytest.importorskip("transformers")
    each = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()}
    config = transformers.MBartConfig(vocab_size=20, d_model=8, **sizes)
    batch = {"input_ids": torch.randint(3, 20, (4, 6)), "labels": torch.randint(3, 20, (4, 5))}
    pair = point(net := transformers.MBartForConditionalGeneration(config))
    assert evaluate(*pair, batch)["nll"] == pytest.approx(net(**batch).loss.item(), rel=1e-3)


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_a_series_of_dates_is_refused(zone):
    with pytest.raises(TypeError, match="dates"):
        predict(*point(nn.Linear(1, 2)), pd.Series(pd.date_range("2020", periods=4, tz=zone)))


def of_a_frame(frame, extra=None):
    assert extra is None
    y = torch.tensor(frame["y"].to_numpy()) if "y" in frame else None
    return linear_model(torch.tensor(frame[["a", "b", "c"]].to_numpy()), y)


def of_arrays(x, y=None):
    return linear_model(torch.from_numpy(x), None if y is None else torch.from_numpy(y))


def framed(x, y):
    return pd.DataFrame(x.numpy(), columns=list("abc")).assign(y=y.numpy(), note="text")


@pytest.mark.parametrize("rows", [40, 1500])
@pytest.mark.parametrize("model", [of_a_frame, of_arrays])
def test_a_hand_written_model_gets_its_frames_its_arrays_and_none(model, rows):
    x, y = line(rows)
    data = (framed(x, y), None) if model is of_a_frame else (x.numpy(), y.numpy())
    mean, guide = exact_posterior(x, y)[0], posterior(model, *data)
    assert_close(guide.mean()["w"], mean, atol=0.02, rtol=0)
    new = data[0][:5].drop(columns="y") if model is of_a_frame else data[0][:5]
    assert_close(predict(model, guide, new).mean, x[:5] @ mean, atol=0.05, rtol=0)
    exported = to_arviz(model, guide, *data, num_samples=8)
    assert exported["log_likelihood"]["obs"].shape == (1, 8, rows)


def test_a_models_frame_is_sampled_whole_and_cut_into_minibatches(tmp_path):
    x, y = line(200)
    mean, frame = exact_posterior(x, y)[0], framed(x, y)
    draws = sample(of_a_frame, (frame,), ess=200, progress=False).get_samples()["w"]
    assert_close(draws.mean(0), mean, atol=0.02, rtol=0)
    guide = EnsemblePatchGuide.map(of_a_frame)
    fit(of_a_frame, guide, (frame,), epochs=40, lr=0.1, batch_size=50, checkpoint=tmp_path / "run")
    assert_close(guide.mean()["w"], mean, atol=0.03, rtol=0)


def level(y, kind=dist.NanMaskedNormal):
    mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("obs", kind(mean, 1.0), obs=y)


def test_a_distribution_that_masks_nans_gets_them():
    y = 2 + torch.randn(20)
    y[::4] = torch.nan
    assert_close(posterior(level, y).mean()["mean"], y.nansum() / (15 + 1 / 25), atol=0.03, rtol=0)
    with pytest.raises(ValueError, match="'obs'"):
        posterior(level, y, dist.Normal)


def test_options_that_equal_their_defaults_change_nothing():
    data, guide = line(), EnsemblePatchGuide.posterior(linear_model)
    assert fit(linear_model, guide, data, holdout="".join("auto"), callbacks=[]).converged


def test_labels_of_several_parts_are_refused():
    data, labels = line(4), pd.MultiIndex.from_product([["north", "south"], [1, 2]])
    with pytest.raises(TypeError, match=r"coords\['data'\].*MultiIndex"):
        to_arviz(linear_model, posterior(linear_model, *data), *data, coords={"data": labels})


def test_conformal_intervals_need_a_mean_but_no_variance():
    def prediction(freedom):
        def model(x, y=None):
            slope = pyro.sample("slope", dist.Normal(0.0, 5.0))
            with pyro.plate("data", len(x)):
                pyro.sample("obs", dist.StudentT(freedom, slope * x, 1.0), obs=y)

        return predict(model, posterior(model, x, y), x, num_samples=20)

    y = (x := torch.randn(100)) + torch.randn(100)
    lower, upper = Conformal(heavy := prediction(2.0), y).interval(heavy)
    assert np.mean(((lower <= y) & (y <= upper)).numpy()) == pytest.approx(0.905, abs=0.011)
    with pytest.raises(ValueError, match="no mean"):
        Conformal(prediction(1.0), y)
