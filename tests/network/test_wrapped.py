"""Networks inside PEFT's and torch.compile's wrappers, and what other libraries really do."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, evaluate, export, lift, load, predict, save

from ..scenarios import classes, fit, small_net

pytestmark = pytest.mark.filterwarnings("ignore")


def fitted(net, data, rows=40, **options):
    torch.manual_seed(1)
    model = lift(net, "categorical", num_data=rows)
    guide = EnsemblePatchGuide(model)
    fit(model, guide, data, **{"epochs": 3, "holdout": None, **options})
    return model, guide


@pytest.mark.slow
@pytest.mark.parametrize("how", ["whole", "in place", "one layer"])
def test_a_compiled_network_fits_as_the_plain_one(how):
    (x, y), plain = classes(), small_net()
    net = copy.deepcopy(plain)
    if how == "in place":
        net.compile()
    elif how == "one layer":
        net[3] = torch.compile(net[3])
    pairs = [
        fitted(network, (x, y))
        for network in (plain, torch.compile(net) if how == "whole" else net)
    ]
    assert_close(*(predict(*pair, x).mean for pair in pairs))
    assert_close(export(*pairs[1])(x)[0], predict(*pairs[0], x).mean)


def with_lora(task):
    import peft
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    if task is None:
        return peft.get_peft_model(
            small_net(nn.LayerNorm), peft.LoraConfig(target_modules=["0", "3"])
        )
    config = transformers.LlamaConfig(intermediate_size=8, pad_token_id=0, **sizes)
    kind = "AutoModelForCausalLM" if task == "CAUSAL_LM" else "AutoModelForSequenceClassification"
    net = getattr(transformers, kind).from_config(config)
    return peft.get_peft_model(net, peft.LoraConfig(task_type=task, r=2))


@pytest.mark.slow
@pytest.mark.parametrize("task", [None, "SEQ_CLS", "CAUSAL_LM"])
def test_a_lora_model_needs_no_hints(task, tmp_path):
    ids, net = torch.randint(1, 9, (40, 1)).repeat(1, 4), with_lora(task)
    data = {"input_ids": ids, "labels": ids if task == "CAUSAL_LM" else ids[:, 0] % 2}
    data = data if task else classes()
    frozen = {name: p.clone() for name, p in net.named_parameters() if not p.requires_grad}
    model = lift(net, "categorical", num_data=40)
    before = evaluate(model, EnsemblePatchGuide.map(model), data)["nll"]
    assert not task or before == pytest.approx(net.eval()(**data).loss.item(), rel=1e-4)
    pair = fitted(net, data, epochs=30)
    assert evaluate(*pair, data)["nll"] < 0.8 * before
    assert_close({name: net.get_parameter(name) for name in frozen}, frozen)
    save(tmp_path / "fit", *pair)
    fresh = lift(with_lora(task), "categorical", num_data=40)
    load(tmp_path / "fit", fresh, guide := EnsemblePatchGuide(fresh))
    assert evaluate(fresh, guide, data) == evaluate(*pair, data)


@pytest.mark.slow
def test_labels_are_shifted_only_where_the_models_own_loss_shifts_them():
    import transformers

    config = transformers.XLMConfig(
        vocab_size=20, emb_dim=8, n_layers=1, n_heads=2, embed_init_std=1.0
    )
    net, ids = transformers.XLMWithLMHeadModel(config).eval(), torch.randint(6, 20, (5, 6))
    batch, model = {"input_ids": ids, "labels": ids}, lift(net, "categorical", num_data=5)
    nll = evaluate(model, EnsemblePatchGuide.map(model), batch)["nll"]
    assert nll == pytest.approx(net(**batch).loss.item(), rel=1e-4)


def test_padded_positions_are_predicted_as_they_were_trained():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
            self.encoder, self.head = nn.TransformerEncoder(layer, 1), nn.Linear(4, 3)

        def forward(self, x):
            return self.head(self.encoder(x, src_key_padding_mask=x[..., 0] == 0).mean(1))

    x, net = torch.randn(6, 5, 4), Pooled()
    x[::2, 3:] = 0
    model = lift(net, "categorical", num_data=6, output="head")
    pair = model, EnsemblePatchGuide.map(model)
    assert_close(predict(*pair, x).mean, net(x).softmax(1))
    assert_close(export(*pair)(x)[0], net(x).softmax(1))


def test_large_identifiers_stay_whole_numbers():
    class Hashed(nn.Linear):
        def forward(self, x):
            return super().forward((x % 2).float())

    net, x = Hashed(2, 3), 2**40 + torch.randint(9, (6, 2))
    model = lift(net, "categorical", num_data=6)
    assert_close(predict(model, EnsemblePatchGuide.map(model), x).mean, net(x).softmax(1))
