"""What every method is given alike: the rows, the network, the epochs and the rates to try."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models import CifarResNet

from ..images.data import load_splits

Rows = tuple[Tensor, Tensor]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Task:
    """``unfamiliar`` are inputs of classes that training never sees."""

    build: Callable[[], nn.Module]
    train: Rows
    validation: Rows
    test: Rows
    unfamiliar: Tensor | None = None


def _cifar(folder: Path) -> tuple[Rows, Rows]:
    arrays = np.load(folder / "cifar-100" / "subset.npz")
    train, test = (
        (torch.tensor(arrays[f"x_{part}"]).permute(0, 3, 1, 2) / 255, arrays[f"y_{part}"])
        for part in ("train", "test")
    )
    return tuple(((x - 0.48) / 0.27, torch.tensor(y).long()) for x, y in (train, test))


def from_scratch(folder: Path, depth: int, rows: int = 8000) -> Task:
    (x, y), (test_x, test_y) = _cifar(folder)
    x, test_x = (functional.avg_pool2d(each, 2).contiguous() for each in (x, test_x))
    build = partial(CifarResNet, depth, 100, 3, widths=(16, 16, 32, 64), strides=(2, 1, 2, 2))
    return Task(build, (x[:rows], y[:rows]), (x[-2000:], y[-2000:]), (test_x, test_y))


def pretrained_resnet(folder: Path) -> Task:
    """Every fifth class, at 48 pixels."""
    import timm

    def part(x: Tensor, y: Tensor, rest: int) -> Rows:
        own = y % 5 == rest
        return functional.interpolate(x[own], 48, mode="bilinear").contiguous(), y[own] // 5

    train, test = _cifar(folder)
    x, y = part(*train, 0)
    build = partial(timm.create_model, "resnet18.a1_in1k", pretrained=True, num_classes=20)
    parts = (x[:1500], y[:1500]), (x[-500:], y[-500:]), part(*test, 0)
    return Task(build, *parts, part(*test, 2)[0][:400])


class Padded(nn.Module):
    """A text classifier that drops the padding which a batch does not need."""

    def __init__(self, classes: int) -> None:
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.encoder = AutoModelForSequenceClassification.from_pretrained(
            MINILM, num_labels=classes
        ).train()

    def get_classifier(self) -> nn.Module:
        return self.encoder.classifier

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens[:, : int(tokens.any(0).sum())]
        return self.encoder(tokens, attention_mask=tokens > 0).logits


def pretrained_text(folder: Path) -> Task:
    """Every fifth intent, with 30 sentences of each on average."""
    from transformers import AutoTokenizer

    parts = json.loads((folder / "clinc150" / "data_small.json").read_text())
    intents = sorted({intent for _, intent in parts["train"]})[::5]
    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def encode(pairs: list[Any]) -> Rows:
        texts = [text for text, _ in pairs]
        labels = [intents.index(intent) if intent in intents else -1 for _, intent in pairs]
        tokens = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        return tokens, torch.tensor(labels)

    def known(name: str) -> list[Any]:
        return [pair for pair in parts[name] if pair[1] in intents]

    def by_length(pairs: list[Any]) -> Rows:
        return encode(sorted(pairs, key=lambda pair: len(pair[0])))

    x, y = encode(known("train"))
    rows = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:900]
    rest = by_length(known("val")), by_length(known("test")), by_length(parts["oos_test"][::3])[0]
    return Task(partial(Padded, len(intents)), (x[rows], y[rows]), *rest)


def fashion(_: Path) -> Task:
    splits = load_splits(
        "fashion-mnist", None, num_train=10_000, num_validation=10_000, augment=False
    )
    parts = (
        ((p.x / 255 - 0.3) / 0.35, p.y) for p in (splits.train, splits.validation, splits.test)
    )
    return Task(partial(CifarResNet, 6, 10, 1, widths=(16, 32, 64), strides=(2, 2, 2)), *parts)


def signals(_: Path) -> Task:
    """MNIST-1D (Greydanus and Kobak, 2024), which its own package generates."""
    from mnist1d.data import get_dataset_args, make_dataset

    options = get_dataset_args()
    options.num_samples = 10_000
    made = make_dataset(options)
    x = torch.tensor(np.concatenate([made["x"], made["x_test"]])).float()[:, None]
    y = torch.tensor(np.concatenate([made["y"], made["y_test"]]))

    def build() -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, stride in ((1, 1), (32, 2), (32, 2), (32, 2)):
            layers += [nn.Conv1d(inputs, 32, 3, stride, 1), nn.BatchNorm1d(32), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(160, 10))

    return Task(build, (x[:1500], y[:1500]), (x[4000:5000], y[4000:5000]), (x[5000:], y[5000:]))


@dataclass(frozen=True)
class Setting:
    load: Callable[[Path], Task]
    epochs: int
    rates: tuple[float, ...]
    methods: tuple[str, ...]
    batch_size: int = 128
    pretrained: bool = False


PLAIN, ENSEMBLE, PEER = "Plain", "Ensemble of 5", "BatchEnsemble"
OURS, LEAN, RETROFIT = "Ours", "Ours, gains=None", "Ours, retrofit"
_PAIR, _ALL = (PLAIN, OURS), (PLAIN, ENSEMBLE, PEER, OURS, LEAN)
SETTINGS = {
    "fashion": Setting(fashion, 15, (0.04,), (*_ALL, RETROFIT)),
    "resnet32-short": Setting(partial(from_scratch, depth=32), 15, (0.01,), (*_PAIR, ENSEMBLE)),
    "resnet32-long": Setting(partial(from_scratch, depth=32), 30, (0.01,), (*_PAIR, ENSEMBLE)),
    "resnet110": Setting(partial(from_scratch, depth=110, rows=4000), 15, (0.003,), _PAIR),
    "minilm": Setting(pretrained_text, 4, (4e-4,), _PAIR, 32, pretrained=True),
    "resnet18": Setting(pretrained_resnet, 4, (1e-3,), _PAIR, 32, pretrained=True),
    "signals": Setting(signals, 40, (0.003, 0.01, 0.03), _ALL),
}
