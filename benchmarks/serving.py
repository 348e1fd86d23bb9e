"""One row through the exported module, against the plain network. Run it alone.

python -m benchmarks.serving

Both return probabilities. Each is timed as it is, and as a file in ONNX Runtime.
"""

import argparse
import io
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from models import mlp
from pyro_empatch import export

from .results import Results
from .speed import RESNET_18, WIDE_MLP, Task, pair, repeated, take_turns


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        import transformers

        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes))
        self.head = nn.Linear(384, 10)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.bert(ids).pooler_output)


# Network, one row, the plain network's rows, calls a round.
CASES: dict[str, tuple[Callable[[], nn.Module], Callable[[], Tensor], int, int]] = {
    "ResNet-18, 224 px": (RESNET_18, partial(torch.randn, 1, 3, 224, 224), 5, 1),
    "Transformer 6 × 384, 32 tokens": (Encoder, partial(torch.randint, 1000, (1, 32)), 5, 2),
    "MLP 784-256-256-10": (WIDE_MLP, partial(torch.randn, 1, 784), 1, 300),
    "MLP 13-50-10": (partial(mlp, 13, 50, 10), partial(torch.randn, 1, 13), 1, 500),
}


def in_onnx(module: nn.Module, x: Tensor) -> tuple[Task, dict[str, int]]:
    """A call of the module's file, and the size of each kind of file."""
    program = torch.export.export(module, (x,))
    program.example_inputs = None
    torch.export.save(program, archive := io.BytesIO())
    file = torch.onnx.export(program, (x,), verbose=False).model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # They take turns.
    session = onnxruntime.InferenceSession(file, options)
    feed = {session.get_inputs()[0].name: x.numpy()}
    return partial(session.run, None, feed), {"pt2": len(archive.getvalue()), "onnx": len(file)}


@torch.no_grad()
def measure(case: str) -> dict[str, Any]:
    build, row, rows, calls = CASES[case]
    net, x = build(), row()
    batch = torch.cat([x] * rows)
    ours, plain = export(*pair(net, 50_000)), nn.Sequential(net, nn.Softmax(1)).eval()
    (plain_file, plain_sizes), (our_file, our_sizes) = in_onnx(plain, batch), in_onnx(ours, x)
    runtimes = {"eager": (partial(plain, batch), partial(ours, x)), "onnx": (plain_file, our_file)}
    measured = {
        name: take_turns({"plain": repeated(first, calls), "ours": repeated(second, calls)}, 15)
        for name, (first, second) in runtimes.items()
    }
    return measured | {"rows": rows, "size": {k: our_sizes[k] / plain_sizes[k] for k in our_sizes}}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.manual_seed(0)
    Results("serving").ensure_all({case: partial(measure, case) for case in CASES})
