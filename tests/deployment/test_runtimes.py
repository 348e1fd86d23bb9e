"""The exported module under torch's tracers and ONNX Runtime."""

import io
import json

import pytest
import torch
from torch import nn

from models import mlp, torchvision_resnet
from pyro_empatch import export, predict

from ..scenarios import python
from .networks import NETWORKS, pair
from .test_export import assert_matches

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
SHOWN = ["mlp", "resnet", "bert"]
ALONE = """
import importlib.abc, json, sys

class Absent(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("pyro", "pyro_empatch", "models", "transformers"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
import onnxruntime, torch

results = {}
for name in sys.argv[1:]:
    x = torch.load(f"{name}.pt")
    arrays = {k: v.numpy() for k, v in x.items()} if isinstance(x, dict) else {"x": x.numpy()}
    session = onnxruntime.InferenceSession(f"{name}.onnx")
    feed = dict(zip([node.name for node in session.get_inputs()], arrays.values()))
    both = torch.export.load(f"{name}.pt2").module()(x), session.run(None, feed)
    results[name] = [[output.tolist() for output in outputs] for outputs in both]
print(json.dumps(results))
"""


def traced(served, x):
    rows = {0: torch.export.Dim("rows")}
    shapes = dict.fromkeys(x, rows) if isinstance(x, dict) else rows
    return torch.export.export(served, (x,), dynamic_shapes=(shapes,))


@pytest.mark.parametrize(
    "name", ["mlp with norms", "encoder", "segmenter", "sequence first", "transposed weight"]
)
def test_a_program_takes_any_number_of_rows(name):
    build, inputs = NETWORKS[name]
    model, guide = pair(build())
    program = traced(export(model, guide), inputs(2)).module()
    for rows in (1, 6):
        assert_matches(program(x := inputs(rows)), predict(model, guide, x))


def test_the_files_run_without_pyro_or_this_package(tmp_path):
    expected = {}
    for name in SHOWN:
        build, inputs = NETWORKS[name]
        model, guide = pair(build())
        program = traced(export(model, guide), inputs(2))
        dense = [n for n in program.graph.nodes if "linear" in n.name or "conv2d" in n.name]
        assert len(dense) <= sum(p.dim() > 1 for p in model.net.parameters())
        torch.export.save(program, tmp_path / f"{name}.pt2")
        torch.onnx.export(program, verbose=False).save(tmp_path / f"{name}.onnx")
        torch.save(x := inputs(5), tmp_path / f"{name}.pt")
        expected[name] = predict(model, guide, x)
    results = json.loads(python("-c", ALONE, *SHOWN, cwd=tmp_path).stdout)
    for name, prediction in expected.items():
        for outputs in results[name]:
            assert_matches(map(torch.tensor, outputs), prediction)


@pytest.mark.parametrize("name", [*SHOWN, "encoder"])
def test_it_compiles_to_one_graph_of_one_pass(name):
    build, inputs = NETWORKS[name]
    (model, guide), x, sizes = pair(build()), inputs(3), []

    def backend(graph, _):
        sizes.append(
            sum("linear" in str(n.target) or "conv2d" in str(n.target) for n in graph.graph.nodes)
        )
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(export(model, guide), backend=backend, fullgraph=True)
    assert_matches(compiled(x), predict(model, guide, x))
    assert sizes[0] < 2 * sum(p.dim() > 1 for p in model.net.parameters())


@pytest.mark.parametrize("name", ["functional", "called and read"])
def test_a_weight_that_is_read_without_its_layer_is_right_under_every_tracer(name):
    build, inputs = NETWORKS[name]
    (model, guide), x = pair(build(), init_spread=0.6), inputs(3)
    torch.compiler.reset()
    compiled = torch.compile(export(model, guide), backend="eager", fullgraph=True)
    for run in (compiled, traced(export(model, guide), x).module()):
        assert_matches(run(x), predict(model, guide, x))


@pytest.mark.parametrize(
    "build", [lambda: torchvision_resnet(18, 10), lambda: mlp(512, 512, 512, 2)]
)
def test_the_shared_weights_are_held_once(build):
    def size(module):
        torch.save(module.state_dict(), file := io.BytesIO())
        return file.tell()

    model, guide = pair(build())
    assert size(export(model, guide)) < 1.06 * size(model.net)


def test_a_program_treats_padded_positions_as_predict_does():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.embed, self.encoder = nn.Embedding(7, 4), nn.TransformerEncoder(layer, 1)
            self.head = nn.Linear(4, 3)

        def forward(self, ids):
            return self.head(self.encoder(self.embed(ids), src_key_padding_mask=ids == 0).mean(1))

    ids = torch.randint(1, 7, (4, 5)) * (torch.arange(5) < torch.arange(2, 6)[:, None])
    model, guide = pair(Padded())
    program = torch.export.export(export(model, guide), (ids,)).module()
    assert_matches(program(ids), predict(model, guide, ids))
