"""Gains of a layer's matrix, against the same matrices in plain torch."""

import copy
import weakref

import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from torch import nn
from torch.testing import assert_close

from pyro_empatch import EnsemblePatchGuide, lift, load, predict, save
from pyro_empatch.prediction import sample_network
from pyro_empatch.training import DirectLoss

from ..scenarios import choosing, classes, classifier, fit, free_classifier, small_net

KINDS = [{"gains": "inputs"}, {"gains": "outputs"}, {"gains": "both"}]
KINDS = [kind | {"sigma": 0, "init_spread": 0.3} for kind in KINDS]
KINDS.append(KINDS[0] | {"sites": "all"})


def convolutional(size):
    layers = nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 4, 3, padding=1), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * size**2, 3))


def differentiable_means(guide):
    """``components()``, written out from the parameters: a gain's are its centred offsets."""
    means, count = guide.components(), guide.num_components
    for name in (name for name in means if name.endswith("_gain")):
        offsets = guide.get_parameter(f"[{name.replace('.', ':')}]")
        means[name] = offsets - guide.weights.to(offsets) @ offsets
    for name in means:
        own = guide.get_parameter(f"[{name.replace('.', ':')}]")
        means[name] = own.expand(count, *own.shape[1:]) if len(own) == 1 else means[name]
    assert_close(means, guide.components())
    return means


def by_hand(net, means, k):
    """The weights of component k, written out with diagonal matrices."""
    values = dict(net.named_parameters()) | {n: m[k] for n, m in means.items() if "._" not in n}
    for layer in {name.partition("._")[0] for name in means if "._" in name}:
        own = {n.partition("._")[2]: m[k] for n, m in means.items() if n.startswith(f"{layer}._")}
        weight = values[f"{layer}.weight"]
        before, after = torch.eye(weight.shape[1]), torch.eye(weight.shape[0])
        if "in_gain" in own:
            before = before @ torch.diag(1 + own["in_gain"])
        if "out_gain" in own:
            after = torch.diag(1 + own["out_gain"])
        values[f"{layer}.weight"] = torch.einsum("ao,oi...,ib->ab...", after, weight, before)
    return values


@pytest.mark.parametrize("size", [2, 7])
@pytest.mark.parametrize("options", KINDS, ids=str)
def test_each_row_gets_one_components_matrices_and_their_gradient(options, size, monkeypatch):
    monkeypatch.setattr("pyro_empatch.network.hooks._LARGE_INPUT", 100)
    net, x = convolutional(size), torch.randn(6, 2, size, size)
    model = lift(net, "categorical", num_data=6)
    guide = EnsemblePatchGuide(model, 3, coupling="joint", per_example=True, **options)
    trace = poutine.trace(poutine.replay(model, poutine.trace(guide).get_trace(x))).get_trace(x)
    actual, means = trace.nodes["obs"]["fn"].logits, differentiable_means(guide)
    by_component = [torch.func.functional_call(net, by_hand(net, means, k), x) for k in range(3)]
    by_component = torch.stack(by_component).log_softmax(-1)
    own = (by_component - actual).abs().amax(-1).argmin(0)
    assert own.bincount().tolist() == [2, 2, 2]
    expected, learned = by_component[own, torch.arange(6)], [*guide.parameters(), net[2].weight]
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(out[:, 0].sum(), learned) for out in (actual, expected)))


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_predict_and_a_plain_copy_use_the_same_matrices(options):
    net, x = convolutional(2), torch.randn(6, 2, 2, 2)
    model = lift(net, "categorical", num_data=6)
    guide = EnsemblePatchGuide(model, 3, coupling="joint", **options)
    by_component = [
        torch.func.functional_call(net, by_hand(net, guide.components(), k), x) for k in range(3)
    ]
    assert_close(sample_network(model, guide, component=1)(x), by_component[1])
    expected = torch.stack(by_component).softmax(-1).mean(0)
    assert_close(predict(model, guide, x).mean, expected)
    drawn = Predictive(model.eval(), guide=guide, num_samples=1)(x)
    values = {name: drawn[name].reshape(1, *m.shape[1:]) for name, m in guide.components().items()}
    stored = {name: drawn[name] for name in values}
    logits = poutine.trace(poutine.condition(model, {n: v[0] for n, v in values.items()}))
    own = torch.func.functional_call(net, by_hand(net, values, 0), x).log_softmax(-1)
    assert_close(logits.get_trace(x).nodes["obs"]["fn"].logits, own)
    assert_close(predict(model, stored, x).mean, own.exp())


def test_the_elbo_is_the_loss_plus_the_squared_means():
    net, (x, y) = small_net(nn.LayerNorm), classes()
    model = lift(net, "categorical", num_data=40, prior_scale=2)
    guide = EnsemblePatchGuide(model, 3, coupling="joint", **KINDS[2])
    means = differentiable_means(guide)
    learned = [*guide.parameters(), net[0].weight]
    logits = torch.func.functional_call(net, by_hand(net, means, 2), x)
    size = sum(p.square().sum() for p in (*(m[2] for m in means.values()), net[0].weight))
    expected = nn.functional.cross_entropy(logits, y, reduction="sum") + size / 8
    actual = Trace_ELBO().differentiable_loss(model, choosing(guide, [2]), x, y)
    gradients = (
        torch.autograd.grad(loss, learned, retain_graph=True) for loss in (actual, expected)
    )
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_model_has_factors_only_for_a_guide_that_supplies_them():
    model, (x, y) = lift(small_net(), "categorical", num_data=40), classes()
    guide = EnsemblePatchGuide(model)
    assert list(guide.components()) == [*model.site_names, "3._in_gain"]
    assert list(AutoNormal(model)(x, y)) == list(model.site_names)
    for options in (
        {"gains": None},
        {"sites": "norm"},
    ):
        assert set(EnsemblePatchGuide(model, **options).components()) <= set(model.site_names)


def test_a_layer_whose_weight_is_read_by_its_parent_still_gets_its_factors():
    class Reads(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.fc = nn.Linear(4, 5), nn.Linear(5, 3)

        def forward(self, x):
            return self.first(x).to(self.fc.weight.dtype) @ self.fc.weight.T

    model, data = (
        lift(Reads(), "categorical", num_data=40, sites="first.bias", prior_scale=1e9),
        classes(),
    )
    guide = EnsemblePatchGuide(model, gains="inputs", per_example=True)
    DirectLoss(model, guide)(*data).backward()
    assert guide.get_parameter("[fc:_in_gain]").grad.abs().max() > 1e-4


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_activation_checkpointing_leaves_the_gradients_as_they_are(norm, reentrant):
    class Net(nn.Module):
        saves = False

        def __init__(self):
            super().__init__()
            self.first, self.fc = nn.Linear(4, 6), nn.Linear(6, 3)
            self.block = nn.Sequential(nn.Linear(6, 6), norm(6), nn.Dropout(0.3), nn.Tanh())

        def forward(self, x):
            run = torch.utils.checkpoint.checkpoint
            x = self.first(x)
            return self.fc(
                run(self.block, x, use_reentrant=reentrant) if self.saves else self.block(x)
            )

    model, data = lift(Net(), "categorical", num_data=40), classes()
    guide, own = EnsemblePatchGuide(model), dict(model.net.named_parameters())
    loss = DirectLoss(model, guide)

    def gradients():
        torch.manual_seed(1)
        loss.zero_grad()
        (loss(*data) + loss(*data)).backward()  # Two draws wait for one backward pass.
        return copy.deepcopy({n: p.grad for n, p in loss.named_parameters() if p.grad is not None})

    expected, model.net.saves = gradients(), True
    assert_close(gradients(), expected)
    assert all(p is own[name] for name, p in model.net.named_parameters())


def test_a_backward_pass_that_fails_leaves_the_network_its_own_weights():
    model = lift(small_net(), "categorical", num_data=40)
    own = dict(model.net.named_parameters())
    own["0.weight"].register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        DirectLoss(model, EnsemblePatchGuide(model))(*classes()).backward()
    assert all(p is own[name] for name, p in model.net.named_parameters())


def test_factors_need_a_layer_to_act_on():
    with pytest.raises(ValueError, match="after its first"):
        EnsemblePatchGuide(lift(nn.Linear(4, 3), "categorical", num_data=9), gains="inputs")


@pytest.mark.parametrize("by_file", [True, False])
@pytest.mark.parametrize("order", [1, -1])
def test_a_saved_guides_factors_replace_those_of_the_fresh_one(order, by_file, tmp_path):
    old, new = [free_classifier(), classifier(gains="both")][::order]
    if by_file:
        save(tmp_path / "fit", *old)
        load(tmp_path / "fit", *new)
    else:
        for source, target in zip(old, new, strict=True):
            target.load_state_dict(source.state_dict())
    x = classes()[0]
    assert_close(predict(*new, x).mean, predict(*old, x).mean)


def test_a_layer_that_also_sees_something_other_than_the_batch_trains():
    class Prototypes(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.project = small_net(outputs=5)[:3], nn.Linear(6, 6)
            self.register_buffer("prototypes", torch.randn(3, 6))

        def forward(self, x):
            return self.project(self.body(x)) @ self.project(self.prototypes).T

    model = lift(Prototypes(), "categorical", num_data=40, sites="norm")
    guide = EnsemblePatchGuide(model, gains="inputs")
    history = fit(model, guide, classes(), epochs=30, lr=0.03)
    assert guide.per_example and history.nll[-1] < 0.7 * history.nll[0]


@pytest.mark.parametrize("options", KINDS, ids=str)
def test_a_matrix_larger_than_its_inputs_gives_the_same_outputs_and_gradients(options, double):
    layers = nn.Conv1d(2, 120, 1), nn.Conv1d(120, 120, 3), nn.Flatten(), nn.Linear(240, 150)
    net = nn.Sequential(*layers, nn.Tanh(), nn.Linear(150, 3))
    model = lift(net, "categorical", num_data=4, prior_scale=1e9)
    guide = EnsemblePatchGuide(model, 2, weights=[0, 1], per_example=False, **options)
    x, y = torch.randn(4, 2, 4), torch.randint(3, (4,))
    logits = torch.func.functional_call(net, by_hand(net, differentiable_means(guide), 1), x)
    assert_close(predict(model, guide, x).mean, logits.softmax(1))
    learned = [*guide.parameters(), net[1].weight, net[3].weight]
    losses = DirectLoss(model, guide)(x, y), nn.functional.cross_entropy(logits, y)
    assert_close(*(torch.autograd.grad(loss, learned) for loss in losses), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_with_gains_keeps_one_copy_of_its_inputs(layout, monkeypatch):
    monkeypatch.setattr("pyro_empatch.network.hooks._LARGE_INPUT", 0)

    def kept(gains):
        layers = (
            nn.Conv2d(2, 4, 1),
            nn.ReLU(),
            nn.Conv2d(4, 4, 3, 2),
            nn.Flatten(),
            nn.Linear(196, 3),
        )
        model = lift(nn.Sequential(*layers).to(memory_format=layout), "categorical", num_data=8)
        loss = DirectLoss(model, EnsemblePatchGuide(model, gains=gains, per_example=True))
        storages = []
        layers[1].register_forward_hook(lambda _, __, out: storages.append(storage_of(out)))
        layers[2].register_forward_hook(lambda _, args, __: storages.append(storage_of(args[0])))
        value = loss(torch.randn(8, 2, 16, 16), torch.randint(3, (8,)))
        alive = {storage().data_ptr() for storage in storages if storage() is not None}
        value.backward()
        return len(alive)

    def storage_of(tensor):
        return weakref.ref(tensor.untyped_storage())

    assert kept("inputs") == kept(None) == 1
    monkeypatch.setattr("pyro_empatch.network.hooks._LARGE_INPUT", 2**30)
    assert kept("inputs") == 2
