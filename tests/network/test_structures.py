"""Language models, graphs, sets, packed and time-first sequences, and complex weights."""

import pytest
import torch
from pyro.infer import Trace_ELBO
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save
from pyro_empatch.network import Loss
from pyro_empatch.prediction import sample_network
from pyro_empatch.training import DirectLoss

from ..scenarios import classes, fit, small_net
from .test_targets import point


def language_model(kind):
    import transformers as t

    sizes = {"vocab_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
    if kind == "causal":
        return t.GPT2LMHeadModel(t.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    if kind == "masked":
        return t.BertForMaskedLM(t.BertConfig(**sizes, intermediate_size=8)).eval()
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = t.T5Config(vocab_size=12, decoder_start_token_id=0, **sizes)
    return t.T5ForConditionalGeneration(config).eval()


def tokens(length):
    ids, seen = (
        torch.randint(2, 12, (4, length)),
        torch.arange(length) < length - torch.arange(4)[:, None],
    )
    return {"input_ids": ids, "attention_mask": seen.long(), "labels": ids.where(seen, -100)}


@pytest.mark.parametrize("kind", ["causal", "masked", "encoder-decoder"])
def test_a_language_models_nll_and_gradient_are_those_of_its_own_loss(kind):
    net, batches = language_model(kind), [tokens(5), tokens(7)]
    counts = [int((b["labels"][:, kind == "causal" :] >= 0).sum()) for b in batches]
    losses = [net(**batch).loss for batch in batches]
    pair = point(net, "categorical", 8)
    mean = sum(loss.item() * count for loss, count in zip(losses, counts, strict=True)) / sum(
        counts
    )
    assert evaluate(*pair, batches)["nll"] == pytest.approx(mean, rel=1e-5)
    weight = next(
        p for n, p in net.named_parameters() if p.dim() == 2 and n not in pair[0].site_names
    )
    (expected,) = torch.autograd.grad(losses[0] * counts[0] / 4, weight)
    inputs = {key: value for key, value in batches[0].items() if key != "labels"}
    elbo = Trace_ELBO().differentiable_loss(*pair, inputs, batches[0]["labels"]) / 8
    for loss in (DirectLoss(*pair)(batches[0]), elbo):
        assert_close(torch.autograd.grad(loss, weight)[0], expected, atol=1e-5, rtol=1e-3)
    assert_close(DirectLoss(*point(net, Loss(), 8))(batches[0]), losses[0])
    probs = predict(*pair, batches).mean
    assert_close(probs[:4, :5], net(**batches[0]).logits.softmax(-1))
    assert probs.shape == (8, 7, 12) and probs[:4, 5:].isnan().all()


def test_targets_that_were_moved_already_stay_where_they_are():
    net, ids = language_model("causal"), tokens(6)["input_ids"]
    own = pytest.approx(net(ids, labels=ids).loss.item(), rel=1e-5)
    for data in (
        (ids[:, :-1], ids[:, 1:]),
        {"input_ids": ids[:, :-1], "labels": ids[:, 1:]},
        (ids, ids),
    ):
        assert evaluate(*point(net, "categorical", 4), data)["nll"] == own


@pytest.mark.parametrize("kind", ["causal", "encoder-decoder"])
def test_a_fitted_language_model_is_saved_and_one_draw_generates(kind, tmp_path):
    def pair():
        model = lift(language_model(kind), "categorical", num_data=8)
        return model, EnsemblePatchGuide(model)

    batches, fitted, loaded = [tokens(5), tokens(7)], pair(), pair()
    before = evaluate(*fitted, batches)["nll"]
    fit(*fitted, batches, epochs=10)
    save(tmp_path / "fit", *fitted)
    load(tmp_path / "fit", *loaded)
    assert evaluate(*loaded, batches) == evaluate(*fitted, batches)
    assert evaluate(*loaded, batches)["nll"] < 0.9 * before
    made = sample_network(*loaded).generate(
        tokens(3)["input_ids"], max_new_tokens=2, min_new_tokens=2
    )
    assert made.shape == (4, 5 if kind == "causal" else 3)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.fc = small_net(outputs=5), nn.Linear(5, 3)

    def forward(self, points, owner):
        return self.fc(
            torch.zeros(int(owner.max()) + 1, 5).index_add(0, owner, self.encode(points))
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.fc = nn.GRU(4, 5), nn.Linear(5, 3)

    def forward(self, packed):
        return self.fc(self.rnn(packed)[1][0])


def sets():
    return Pooled(), (torch.randn(20, 4), torch.arange(20) % 6)


def packed():
    sequences = [torch.randn(n, 4) for n in (2, 5, 3, 1, 4, 4)]
    return Recurrent(), nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)


def graphs():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm, self.fc = GCNConv(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)

        def forward(self, graph):
            nodes = self.norm(self.conv(graph.x, graph.edge_index))
            return self.fc(global_mean_pool(nodes, graph.batch))

    examples = [
        Data(torch.randn(n, 4), torch.randint(n, (2, 6)), y=torch.tensor([n % 3]))
        for n in range(3, 9)
    ]
    return Net(), Batch.from_data_list(examples)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", [sets, packed, graphs])
def test_inputs_with_no_common_first_dimension(make):
    (net, x), y = make(), torch.arange(6) % 3
    data, logits = [x if make is graphs else (x, y)], net.eval()(*x if make is sets else (x,))
    pair = point(net, "categorical", 6, output="fc")
    assert_close(DirectLoss(*pair)(x, y), functional.cross_entropy(logits, y))
    assert_close(predict(*pair, data).mean, logits.softmax(1))
    model = lift(net, "categorical", num_data=6, output="fc", prior_scale=100)
    history = fit(model, guide := EnsemblePatchGuide(model), data, epochs=40, lr=0.03)
    assert history.nll[-1] < 0.6 * history.nll[0] and evaluate(model, guide, data)["accuracy"] > 0.6


def test_a_time_first_network_is_told_so():
    class TimeFirst(Recurrent):
        def forward(self, x):
            return self.fc(self.rnn(x)[0])

    data = torch.randn(12, 30, 4), torch.randn(12, 30, 3)
    with pytest.raises(ValueError, match="batch_first=True"):
        fit(*point(TimeFirst(), "normal"), data, epochs=1)


def test_complex_weights_train_as_point_estimates():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.fc = nn.Linear(3, 6, dtype=torch.complex64), nn.Linear(6, 3)

        def forward(self, x):
            return self.fc(self.mix(torch.fft.rfft(x)).real)

    net, (x, y) = Spectral(), classes()
    model = lift(net, "categorical", num_data=40)
    expected = functional.cross_entropy(net(x), y) + net.mix.weight.abs().square().sum() / 80
    losses = expected, DirectLoss(model, EnsemblePatchGuide.map(model))(x, y)
    assert_close(*(torch.autograd.grad(loss, net.mix.weight) for loss in losses))
    fit(model, guide := EnsemblePatchGuide(model), (x, y), epochs=60, lr=0.03)
    assert evaluate(model, guide, (x, y))["accuracy"] > 0.85


def test_a_fit_goes_on_with_more_data_and_keeps_its_patch():
    data, more = classes(), classes(60)
    model = lift(net := small_net(), "categorical", num_data=40)
    start = {name: value.clone() for name, value in net.state_dict().items()}
    fit(model, guide := EnsemblePatchGuide(model), data, epochs=30)
    again = lift(net, "categorical", num_data=60)
    assert_close(EnsemblePatchGuide(again, 3).mean(), guide.mean())
    with pytest.raises(ValueError, match=r"model\.num_data = 60"):
        fit(model, guide, more, epochs=1)
    model.num_data = 60
    assert fit(model, guide, more, epochs=1).nll[0] < 0.9
    net.load_state_dict(start)
    fresh = EnsemblePatchGuide(lift(net, "categorical", num_data=60))
    assert_close(fresh.mean()["3.weight"], start["3.weight"])
