"""What ``_foreign`` assumes of Pyro's and torch's private API. A failure here names the change."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from pyro.nn.module import to_pyro_module_
from pyro.ops.einsum import torch_log
from torch import nn

from pyro_empatch._core import foreign

from ..scenarios import line, linear_model, small_net


def test_base_classes():
    assert isinstance(nn.SyncBatchNorm(2), foreign.BatchNorm)
    assert isinstance(nn.InstanceNorm1d(2), foreign.TrackingNorm)
    assert not isinstance(nn.InstanceNorm1d(2), foreign.BatchNorm)
    assert isinstance(nn.ConvTranspose2d(1, 1, 1), foreign.Convolution)


def test_a_module_reads_its_tensors_from_its_tables():
    layer, other = nn.BatchNorm1d(2), torch.ones(2)
    foreign.parameter_table(layer)["bias"] = foreign.buffer_table(layer)["running_var"] = other
    assert layer.bias is layer.running_var is other


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks_are_seen(kind):
    layer = nn.Linear(1, 1)
    with getattr(layer, f"register_{kind}_hook")(print):
        assert foreign.has_hooks(layer)
        assert any(
            print in getattr(v, "values", list)() for v in foreign.plain_attributes(layer)
        ) == ("forward" in kind)
    assert not foreign.has_hooks(layer)


def test_a_hook_goes_first_and_leaves_no_trace():
    layer = nn.Identity()
    with layer.register_forward_hook(lambda *call: 2 * call[2]):
        with foreign.forward_hooks(layer, lambda *call: call[2] + 1):
            assert layer(torch.ones(())) == 4
        assert layer(torch.ones(())) == 2
    assert not foreign.has_hooks(layer)


def test_a_graph_holds_a_backward_pass_for_any_number_of_rows():
    def slope(x):
        probe = torch.zeros_like(x, requires_grad=True)
        return torch.autograd.grad((x + probe).tanh().sum(), probe)

    graph, x = foreign.graph_of(slope, torch.ones(5, 2)), torch.randn(3, 2)
    torch.testing.assert_close(graph(x)[0], 1 - x.tanh().square())
    assert "backward" not in graph.code


def test_a_shell_shares_tensors_and_nothing_else():
    norm = nn.BatchNorm1d(2)
    net = nn.Sequential(norm, norm)
    shell = foreign.shell_of(net, {})
    assert shell[0] is shell[1] and shell[0].weight is norm.weight and not shell[0].training
    shell[0].weight, shell[0].running_mean = nn.Parameter(torch.zeros(2)), torch.ones(2)
    shell[0].register_forward_hook(print)
    assert norm.training and norm.weight.all() and not norm.running_mean.any()
    assert not foreign.has_hooks(norm)


def test_ddp_leaves_out_what_it_is_told_to():
    ours, theirs = nn.Linear(1, 1), nn.Linear(1, 1)
    foreign.leave_out_of_ddp(ours, ["bias"])
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        theirs, ["bias"]
    )
    key = "_ddp_params_and_buffers_to_ignore"
    assert getattr(ours, key) == getattr(theirs, key)


def test_transforms_are_noticed():
    seen = []
    torch.func.grad(lambda x: seen.append(foreign.is_traced()) or x)(torch.ones(()))
    assert seen == [True] and not foreign.is_traced()


def test_operations_on_lists():
    tensors = [torch.tensor([3.0, 4.0]), torch.ones(1)]
    assert [norm.item() for norm in foreign.norms(tensors)] == [5, 1]
    foreign.foreach_add(tensors, [torch.ones(2), torch.ones(1)], 2)
    assert torch.cat(tensors).tolist() == [5, 6, 3]
    foreign.foreach_lerp(tensors, [torch.ones(2), -torch.ones(1)], 0.25)
    assert torch.cat(tensors).tolist() == [4, 4.75, 2]


def test_the_store_holds_the_very_tensor():
    store, tensor = pyro.get_param_store(), nn.Parameter(torch.ones(2, 3).T)
    foreign.store_param("a", tensor)
    assert foreign.stored_params()["a"] is tensor and store.param_name(tensor) == "a"
    assert pyro.param("a").unconstrained() is tensor
    foreign.store_param("a", None)
    assert store.get_state() == {"params": {}, "constraints": {}} and not store.param_name(tensor)


def test_svi_trains_what_a_param_statement_shows():
    weight = nn.Parameter(torch.ones(()))

    def model():
        foreign.param_statement("w", weight)
        pyro.factor("f", weight)

    pyro.infer.SVI(model, lambda: None, pyro.optim.SGD({"lr": 1}), Trace_ELBO()).step()
    assert pickle.loads(pickle.dumps(weight)) == 2


def test_pyro_modules_can_be_hidden_and_made_plain():
    to_pyro_module_(net := small_net())
    net[3].bias = PyroSample(dist.Normal(0.0, 1.0).expand([3]).to_event(1))
    assert list(foreign.pyro_samples(net[3])) == ["bias"] and not foreign.pyro_samples(net[0])
    with foreign.params_hidden(list(net.modules())):
        net(torch.randn(2, 4))
    assert not pyro.get_param_store()
    foreign.make_plain(net[3], {"3.bias": torch.ones(3)})
    assert not isinstance(net[3], PyroModule) and net[3].get_parameter("bias").all()


def test_renaming_a_guide_renames_its_entries():
    foreign.rename_guide(guide := AutoNormal(linear_model), lambda name: f"{name}_7")
    guide(*line())
    assert set(pyro.get_param_store()) == {"AutoNormal_7.locs.w", "AutoNormal_7.scales.w"}


def test_a_prototype_gives_the_plates_and_survives_copying():
    guide = AutoDelta(linear_model)
    foreign.set_prototype(
        guide, {"obs": poutine.trace(linear_model).get_trace(*line()).nodes["obs"]}
    )
    assert foreign.create_plates(guide)["data"].size == 40
    twin = object.__new__(AutoDelta)
    twin.__setstate__(copy.copy(foreign.guide_state(guide)))
    assert twin.model is guide.model
    twin.__setstate__(foreign.guide_state(guide, with_model=False))
    assert twin.model is None
    foreign.set_model(twin, print)
    assert twin.model is print


def test_deterministic_sites_are_marked():
    trace = poutine.trace(lambda: pyro.deterministic("a", torch.ones(()))).get_trace()
    assert foreign.is_deterministic(trace.nodes["a"])
    moved = poutine.reparam(linear_model, {"w": LocScaleReparam(0.0)})
    nodes = poutine.trace(moved).get_trace(*line()).nodes
    assert [foreign.is_deterministic(nodes[k]) for k in ("w", "w_decentered", "obs")] == [1, 0, 0]


def test_handlers_are_peeled_off():
    wrapped = poutine.trace(poutine.reparam(poutine.scale(linear_model, 2.0), {}))
    assert foreign.without_handlers(poutine.block(wrapped)) is linear_model


def test_one_particles_loss_is_pyros():
    data, guide = line(), AutoDelta(linear_model)
    loss, trace = foreign.loss_and_trace(Trace_ELBO(), linear_model, guide, data)
    expected = Trace_ELBO().differentiable_loss(linear_model, guide, *data)
    results = [
        (objective, *torch.autograd.grad(objective, guide.parameters()))
        for objective in (loss, expected)
    ]
    torch.testing.assert_close(*results)
    assert trace.nodes["obs"]["log_prob_sum"] < 0


def test_pyros_sum_product_runs_under_vmap():
    terms = torch.randn(4, 3)
    with foreign.vectorised_enumeration():
        log_sums = torch.func.vmap(lambda row: torch_log.einsum("a,a->", row, row))(terms)
    torch.testing.assert_close(log_sums, (2 * terms).logsumexp(1))
    assert torch_log.safe_log is pyro.ops.special.safe_log


def test_the_values_that_handlers_hold_are_found():
    data = line()
    trace = poutine.trace(linear_model).get_trace(*data)
    with poutine.replay(trace=trace), poutine.condition(data={"a": 1}), poutine.substitute(data={}):
        supplied = foreign.supplied_values()
    assert supplied["a"] == 1 and supplied["w"] is trace.nodes["w"]["value"]
    assert not foreign.supplied_values()


def test_swapped_hooks_lie_nearest_to_forward():
    layer, order = nn.Linear(1, 1), []
    layer.register_forward_pre_hook(lambda *_: order.append("own before"))
    layer.register_forward_hook(lambda *_: order.append("own after"))
    hooks = (lambda *_, name=name: order.append(name) for name in ("before", "after"))
    for (table, key), value in foreign.hook_swaps(layer, *hooks):
        table[key] = value
    layer(torch.ones(1))
    assert order == ["own before", "before", "after", "own after"]
    assert foreign.has_forward_hooks(layer) and not foreign.has_forward_hooks(nn.ReLU())
    assert vars(layer)[foreign.PARAMETERS] is foreign.parameter_table(layer)


@pytest.mark.parametrize(("padding_mode", "factor"), [("zeros", 2), ("reflect", 1)])
def test_a_convolution_recomputes_only_the_input_that_it_was_given(padding_mode, factor):
    layer, x = nn.Conv1d(2, 2, 3, padding=1, padding_mode=padding_mode), torch.randn(3, 2, 5)
    (usual,) = torch.autograd.grad(layer(x).sum(), layer.weight)
    foreign.recompute_saved_input(output := layer(x), x, lambda: 2 * x)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), layer.weight)[0], factor * usual)


def test_a_callback_runs_when_the_backward_pass_has_ended():
    x, seen = torch.ones(2, requires_grad=True), []
    (y,) = foreign.differences([3 * x], [x])
    y.register_hook(lambda _: foreign.after_backward(lambda: seen.append(x.grad.tolist())))
    y.sum().backward()
    assert seen == [[2, 2]]
