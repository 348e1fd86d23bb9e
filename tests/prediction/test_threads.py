"""``predict`` and ``evaluate`` from many threads, and what they leave behind."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal
from torch import nn

from pyro_empatch import EnsemblePatchGuide, evaluate, lift, predict
from pyro_empatch.guide import gather
from pyro_empatch.network import init_to_network

from ..guide.test_autoguide import OwnNetwork
from ..scenarios import assert_same, classes, classifier, component, fit, network_with, small_net


class Listed(nn.Module):
    """Reaches its layers through a plain list, a bound method or a closure."""

    def __init__(self, way):
        super().__init__()
        self.body = small_net()
        self.run = {
            "list": [self.body],
            "method": self.body.forward,
            "closure": lambda x: self.body(x),
        }[way]

    def forward(self, x):
        return self.run[0](x) if isinstance(self.run, list) else self.run(x)


def with_guide(model, guide=None):
    return model, EnsemblePatchGuide(
        model, coupling="joint", gains=None
    ) if guide is None else guide(model)


def hooked():
    model, guide = classifier(coupling="joint")
    guide.register_forward_hook(lambda *_: time.sleep(0.001))
    return model, guide


PAIRS = {
    "lifted": lambda: classifier(coupling="joint"),
    "own statistics": lambda: classifier(coupling="joint", per_example=False),
    "in place": lambda: with_guide(
        lift(Listed("list"), "categorical", num_data=40, output="body.3")
    ),
    "hooked": hooked,
    "hand-written": lambda: with_guide(OwnNetwork()),
    "AutoDelta": lambda: with_guide(
        classifier()[0], lambda model: AutoDelta(model, init_loc_fn=init_to_network)
    ),
}


def everything(model, guide):
    store = pyro.get_param_store().get_state()["params"]
    tensors = {**model.state_dict(keep_vars=True), **dict(guide.named_parameters()), **store}
    modes = [module.training for module in (*model.modules(), *guide.modules())]
    return {
        name: (name.startswith(("settings", "laplace")) or id(t), t.tolist())
        for name, t in tensors.items()
    }, modes


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize("cleared", [False, True])
def test_threads_get_a_lone_calls_answer_and_change_nothing(kind, cleared):
    (x, y), (model, guide) = classes(), PAIRS[kind]()
    fit(model, guide, (x, y), epochs=2)
    if cleared:
        pyro.clear_param_store()
    first = next(module for module in model.modules() if isinstance(module, nn.Linear))
    first.register_forward_hook(lambda *_: time.sleep(0.001))  # So that the threads overlap.
    before = everything(model, guide)

    def work(_=None):
        options = {"num_samples": 5, "batch_size": 20, "seed": 1}
        return predict(model, guide, x, **options).mean, evaluate(model, guide, (x, y), **options)

    alone = work()
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, range(6))), [alone] * 6)
    assert everything(model, guide) == before


def test_threads_run_at_once_and_the_network_never_holds_a_draw():
    (x, _), (model, guide) = classes(), classifier(coupling="joint", sigma=0.1)
    barrier, seen, norm = threading.Barrier(3, timeout=20), [], vars(model.net[1])

    def meet(*_):
        barrier.wait()
        seen.append(norm["training"] and isinstance(norm["_parameters"]["weight"], nn.Parameter))

    model.net[2].register_forward_hook(meet)
    ensemble = gather([guide])
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: predict(model, ensemble, x, num_samples=2), range(3)))
    assert seen == [True] * 6


@pytest.mark.parametrize("way", ["list", "method", "closure"])
def test_a_network_that_reaches_its_layers_another_way_still_gets_the_draws(way):
    x, net = classes()[0], Listed(way)
    model, guide = with_guide(lift(net, "categorical", num_data=40, output="body.3"))
    draws = ({k[5:]: v for k, v in component(guide, i).items()} for i in range(5))
    expected = torch.stack([network_with(net.body, draw)(x).softmax(1) for draw in draws]).mean(0)
    torch.testing.assert_close(predict(model, guide, x).mean, expected)


def test_a_networks_own_train_method_decides_its_mode():
    class AlwaysDropout(nn.Dropout):
        def train(self, mode=True):
            return super().train(True)

    model, guide = with_guide(
        lift(small_net().append(AlwaysDropout(1.0)), "categorical", num_data=9)
    )
    torch.testing.assert_close(predict(model, guide, classes()[0]).mean, torch.ones(40, 3) / 3)


def test_predict_neither_converts_a_guide_nor_gives_it_anothers_weights():
    x, model, guide = classes()[0], *classifier()
    model.net.double()
    assert predict(model, guide, x).mean.dtype == torch.float64
    assert {p.dtype for p in (*guide.parameters(), model.likelihood.temperature)} == {torch.float32}
    model = classifier()[0]
    (first := AutoNormal(model))(None)
    pyro.clear_param_store()
    AutoNormal(model, init_loc_fn=init_to_network)(None)
    before = everything(model, first)
    predict(model, first, x)
    assert everything(model, first) == before
