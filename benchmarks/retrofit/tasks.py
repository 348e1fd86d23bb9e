"""Networks that are trained in plain torch, once, and the rows that every method gets."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..deep.corruptions import corrupt_in_turn
from ..deep.images import Rows, cifar_100, fashion_mnist
from ..deep.tasks import MINILM
from ..results import SCRATCH


def cached(name: str, make: Callable[[], Any]) -> Any:
    path = SCRATCH / "retrofit" / f"{name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(make(), path)
    return torch.load(path)


def train(
    net: nn.Module, rows: Rows, steps: int, lr: float = 0.01, decay: float = 1e-4, size: int = 128
) -> nn.Module:
    """Cosine Adam on the squared error or the cross-entropy."""
    x, y = rows
    optimizer = torch.optim.Adam(net.train().parameters(), lr, weight_decay=decay, fused=True)
    batches: list[Tensor] = []
    for step in range(steps):
        batches = batches or list(torch.randperm(len(y)).tensor_split(math.ceil(len(y) / size)))
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * step / steps)) / 2
        output = net(x[part := batches.pop()])
        optimizer.zero_grad()
        if y.is_floating_point():
            functional.mse_loss(output[:, 0], y[part]).backward()
        else:
            functional.cross_entropy(output, y[part]).backward()
        optimizer.step()
    return net.eval()


def trained(name: str, net: nn.Module, rows: Rows, steps: int, **options: Any) -> nn.Module:
    net.load_state_dict(cached(name, lambda: train(net, rows, steps, **options).state_dict()))
    return net.eval()


def dense(*sizes: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    pairs = pairwise(sizes)
    return nn.Sequential(*[m for pair in pairs for m in (nn.Linear(*pair), activation())][:-1])


@torch.no_grad()
def run(net: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([net(part) for part in x.split(256)])


@dataclass
class Classifier:
    """``net`` ends with its output layer. It has seen ``train``, and none of the other rows.

    ``renormalise`` gives inputs another of the usual normalisations.
    """

    net: nn.Sequential
    train: Rows
    held: Rows
    test: Rows
    unfamiliar: dict[str, Tensor]
    renormalise: Callable[[Tensor], Tensor] = functional.normalize


def _embedded(folder: Path) -> dict[str, Rows]:
    from transformers import AutoModel, AutoTokenizer

    parts = json.loads((folder / "clinc150" / "data_small.json").read_text())
    intents = {name: i for i, name in enumerate(sorted({name for _, name in parts["train"]}))}
    tokenizer, encoder = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)

    @torch.no_grad()
    def embed(pairs: list[Any]) -> Rows:
        pairs, embeddings = sorted(pairs, key=lambda pair: len(pair[0])), []
        for start in range(0, len(pairs), 128):
            texts = [text for text, _ in pairs[start : start + 128]]
            tokens = tokenizer(texts, padding=True, return_tensors="pt")
            mask = tokens.attention_mask[..., None]
            embeddings.append((encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))
        return torch.cat(embeddings)[order], torch.tensor([intents.get(n, -1) for _, n in pairs])[
            order
        ]

    return {name: embed(pairs) for name, pairs in parts.items() if name != "oos_train"}


def clinc(folder: Path, seed: int, tuning: bool = False) -> Classifier:
    """All 150 intents: a hidden layer on a frozen MiniLM's mean embedding.

    With ``tuning``, every task gives other rows than its test rows, on which to try ideas.
    """
    parts = cached("clinc", lambda: _embedded(folder))
    torch.manual_seed(seed)
    net = trained(f"clinc,{seed}", dense(384, 256, 150), parts["train"], 900, lr=3e-3, decay=1e-5)
    x, y = parts["val"]
    test = (x[1500:], y[1500:]) if tuning else parts["test"]
    strange = {"out of scope": parts["oos_val" if tuning else "oos_test"][0]}
    return Classifier(net, parts["train"], (x[:1500], y[:1500]), test, strange)


def _with_strangers(
    net: nn.Sequential, rows: tuple[Rows, Rows, Rows], others: Tensor, prepare: Callable[..., Any]
) -> Classifier:
    strange = {"other classes": others, "corrupted": corrupt_in_turn(rows[2][0])}
    parts = ((prepare(x), y) for x, y in rows)
    return Classifier(net, *parts, {name: prepare(x) for name, x in strange.items()})


def convolutions(channels: int, classes: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width, stride in ((16, 2), (32, 1), (32, 2), (64, 1)):
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)]
        layers, channels = [*layers, nn.ReLU()], width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def fashion(_: Path, seed: int, tuning: bool = False) -> Classifier:
    """Four convolutions on six classes of Fashion-MNIST, which the seed chooses, at 14 pixels."""
    (x, y), (new_x, new_y) = cache(fashion_mnist)()
    new_x, new_y = (x[-10_000:], y[-10_000:]) if tuning else (new_x, new_y)
    torch.manual_seed(seed)
    order = torch.randperm(10)
    y, new_y = order[y], order[new_y]
    x, y, known = x[y < 6], y[y < 6], new_y < 6
    rows = (x[:5000], y[:5000]), (x[5000:6000], y[5000:6000])
    rows += ((new_x[known][:2000], new_y[known][:2000]),)
    task = _with_strangers(
        convolutions(1, 6), rows, new_x[~known][:1000], lambda x: functional.avg_pool2d(x, 2) - 0.3
    )
    task.renormalise = lambda x: (x + 0.3 - 0.5) / 0.5
    trained(f"fashion,{seed}", task.net, task.train, 600)
    return task


def cifar(folder: Path, seed: int, tuning: bool = False) -> Classifier:
    """A frozen ImageNet ResNet-18 with a new output layer, on 20 of CIFAR-100's classes."""
    import timm

    (x, y), (new_x, new_y) = cifar_100(folder)
    torch.manual_seed(seed)
    order = torch.randperm(100)
    y, new_y = order[y], order[new_y]
    others = (x[y >= 20] if tuning else new_x[new_y >= 20])[:600]
    x, y = x[y < 20], y[y < 20]
    test = (x[2500:], y[2500:]) if tuning else (new_x[new_y < 20], new_y[new_y < 20])
    rows = (x[:2000], y[:2000]), (x[2000:2500], y[2000:2500]), test
    body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    task = _with_strangers(
        nn.Sequential(body, head := nn.Linear(512, 20)),
        rows,
        others,
        lambda x: (functional.interpolate(x, 64, mode="bilinear") - 0.45) / 0.225,
    )
    task.renormalise = lambda x: 0.225 * x + 0.45
    features = cached(f"cifar features,{seed}", lambda: run(body, task.train[0]))
    trained(f"cifar,{seed}", head, (features, task.train[1]), 400, decay=1e-3)
    task.net.eval()
    return task


CLASSIFIERS = {"CLINC150": clinc, "Fashion-MNIST": fashion, "CIFAR-100": cifar}
