"""With the default patch: lift, train, predict, export, save and load."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from torch import nn

from models import CifarResNet, PyramidNet, torchvision_resnet
from pyro_empatch import EnsemblePatchGuide, evaluate, lift, load, predict, save, to_arviz
from pyro_empatch.prediction import sample_network

from ..scenarios import assert_same, fit, small_net

ROWS = 6


def images(side=32):
    return torch.randn(ROWS, 3, side, side)


def mobilenet():
    from torchvision.models import mobilenet_v3_small

    return mobilenet_v3_small(num_classes=3, width_mult=0.25), images(), "classifier.3"


def densenet():
    from torchvision.models import DenseNet

    return DenseNet(4, (2, 2), 8, num_classes=3), images(), "classifier"


def convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    blocks = [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
    return ConvNeXt(blocks, num_classes=3), images(), "classifier.2"


def vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(32, 8, 1, 2, 8, 16, num_classes=3), images(), "heads.head"


def timm_model():
    import timm

    return timm.create_model("test_efficientnet", num_classes=3), images(), "classifier"


def hugging_face():
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = BertConfig(vocab_size=20, num_hidden_layers=1, num_labels=3, **sizes)
    x = {"input_ids": torch.randint(20, (ROWS, 5)), "attention_mask": torch.ones(ROWS, 5).long()}
    return BertForSequenceClassification(config), x, "classifier"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.lstm = nn.Linear(5, 3), nn.LSTM(4, 5, batch_first=True)

    def forward(self, x):
        return self.read(self.lstm(x)[0][:, -1])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.decode = nn.Embedding(3, 4), nn.LayerNorm(4), nn.Linear(4, 3)
        self.decode.weight = self.embed.weight

    def forward(self, x):
        return self.decode(self.norm(self.embed(x).mean(1)))


class OwnLayerNorm(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.transpose(1, 2)).transpose(1, 2)


def every_norm():
    norms = nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, affine=True), OwnLayerNorm(4), nn.RMSNorm(5)
    net = nn.Sequential(nn.BatchNorm1d(4), *norms, nn.Flatten(), nn.Linear(20, 3))
    return net, torch.randn(ROWS, 4, 5), "6"


def used_twice():
    norm = nn.BatchNorm1d(4)
    return nn.Sequential(norm, nn.Linear(4, 4), norm, nn.Linear(4, 3)), table(), "3"


def converted():
    net = small_net()
    to_pyro_module_(net)
    return net, table(), "3"


def table():
    return torch.randn(ROWS, 4)


def segmentation():
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))


NETWORKS = {
    "resnet": lambda: (torchvision_resnet(18, 3), images(), "fc"),
    "cifar resnet": lambda: (CifarResNet(8, 3), images(8), "fc"),
    "pyramidnet": lambda: (PyramidNet(14, 3, alpha=6), images(7), "fc"),
    "mobilenet": mobilenet,
    "densenet": densenet,
    "convnext": convnext,
    "vit": vit,
    "timm": timm_model,
    "hugging face": hugging_face,
    "lstm": lambda: (Recurrent(), torch.randn(ROWS, 7, 4), "read"),
    "segmentation": lambda: (segmentation(), images(4), "2"),
    "multi-output": lambda: (small_net(), table(), "3"),
    "tied": lambda: (Tied(), torch.randint(3, (ROWS, 5)), "decode"),
    "used twice": used_twice,
    "not affine": lambda: (small_net(lambda n: nn.BatchNorm1d(n, affine=False)), table(), "3"),
    "every norm": every_norm,
    "no norm": lambda: (small_net(nn.Identity), table(), "3"),
    "to_pyro_module_": converted,
}


def output_of(net, x):
    return net(**x).logits if isinstance(x, dict) else net(x)


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_life(name, tmp_path):
    net, x, head = NETWORKS[name]()
    regression = name == "multi-output"
    likelihood = "normal" if regression else "categorical"
    fresh = lift(NETWORKS[name]()[0], likelihood, num_data=ROWS)
    model = lift(net, likelihood, num_data=ROWS)
    assert f"{head}.bias" in model.site_names
    norms = [n for n, m in net.named_modules() if "Norm" in type(m).__name__]
    gains = {f"{n}.weight" for n in norms} & dict(net.named_parameters()).keys()
    assert gains <= set(model.site_names)

    def expected(network):
        output = output_of(network, x).detach()
        return output if regression else output.softmax(1)

    original = expected(copy.deepcopy(net).eval())
    still = EnsemblePatchGuide(model, sigma=0, init_spread=0)
    torch.testing.assert_close(predict(model, still, x, num_samples=2).mean, original)

    y = torch.randn_like(original) if regression else torch.randint_like(original[:, 0], 3).long()
    guide = EnsemblePatchGuide(model)
    start = copy.deepcopy(guide.components())
    SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO()).step(x, y)
    fit(model, guide, (x, y), epochs=1, lr=1e-3)
    assert all(not torch.equal(start[site], means) for site, means in guide.components().items())
    assert evaluate(model, guide, (x, y), num_samples=2)["nll"] > 0
    with pytest.warns(UserWarning, match="too few"):
        data = to_arviz(model, guide, x, y, num_samples=2)
    assert data.posterior_predictive["obs"].shape == (1, 2, *y.shape)

    save(tmp_path / "fit", model, guide)
    loaded = EnsemblePatchGuide(fresh)
    load(tmp_path / "fit", fresh, loaded)
    results = []
    for pair in ((model, guide), (fresh, loaded)):
        torch.manual_seed(1)
        results.append(predict(*pair, x, num_samples=1).mean)
    assert_same(*results)
    torch.manual_seed(1)
    plain = sample_network(model, guide)
    assert not isinstance(plain, PyroModule)
    torch.testing.assert_close(expected(plain), results[0], atol=1e-4, rtol=1e-4)


def test_tied_weights_stay_tied():
    net, x = Tied(), torch.randint(3, (ROWS, 5))
    model = lift(net, "categorical", num_data=ROWS)
    guide = EnsemblePatchGuide(model, coupling="joint", sigma=0, init_spread=1)
    members = [sample_network(model, guide, component=k) for k in range(5)]
    assert members[0].decode.weight is members[0].embed.weight
    expected = torch.stack([member(x).softmax(1) for member in members]).mean(0)
    torch.testing.assert_close(predict(model, guide, x).mean, expected)


def test_a_network_with_pyro_sample_attributes(tmp_path):
    def build():
        net = converted()[0]
        net[3].weight = PyroSample(dist.Normal(0.0, 1.0).expand([3, 6]).to_event(2))
        model = lift(net, "categorical", num_data=60)
        return model, EnsemblePatchGuide(model)

    x = torch.randn(60, 4)
    y = x[:, :3].argmax(1)
    model, guide = build()
    fit(model, guide, (x, y), epochs=40, lr=0.05)
    assert set(guide.components()) == {"1.weight", "1.bias", "3.weight", "3.bias"}
    save(tmp_path / "fit", model, guide)
    load(tmp_path / "fit", *(fresh := build()))
    assert evaluate(*fresh, (x, y))["accuracy"] > 0.85
    assert "3.weight" in to_arviz(*fresh, x, y, num_samples=3, log_likelihood=False).posterior
    plain = sample_network(*fresh)
    assert type(plain) is nn.Sequential and (plain(x).argmax(1) == y).float().mean() > 0.8


def test_sequence_labels_with_the_classes_last():
    x = torch.randn(ROWS, 5, 4)
    y = x[..., :3].argmax(-1)
    net = small_net(nn.LayerNorm)
    with pytest.raises(ValueError, match="class_dim"):
        model = lift(net, "categorical", num_data=ROWS)
        fit(model, EnsemblePatchGuide(model), (x, y), epochs=1)
    model = lift(net, "categorical", num_data=ROWS, class_dim=-1)
    guide = EnsemblePatchGuide.map(model)
    torch.testing.assert_close(predict(model, guide, x).mean, net(x).softmax(-1))
