"""What every method is given alike: the rows, the network, the epochs and the rates to try."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models import CifarResNet, mlp

from .corruptions import corrupt_in_turn
from .images import Rows, cifar_100, fashion_mnist, shift_and_flip

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_CORRUPTED = 2000


@dataclass
class Task:
    """``validation`` rows choose rates. Temperatures come from rows held out of ``train``."""

    build: Callable[[], nn.Module]
    train: Rows
    validation: Rows
    test: Rows
    corrupted: Rows | None = None
    augment: Callable[[Tensor], Tensor] | None = None

    @property
    def likelihood(self) -> str:
        return "normal" if self.train[1].is_floating_point() else "categorical"


def _images(build: Callable[[], nn.Module], data: Sequence[Rows], rows: int, size: int) -> Task:
    """Corruptions come before the images are resized."""
    (x, y), (test_x, test_y) = data
    mean, deviation = x[:rows].mean(), x[:rows].std()

    def prepared(x: Tensor, y: Tensor) -> Rows:
        x = functional.interpolate(x, size, mode="area" if size < x.shape[-1] else "bilinear")
        return ((x - mean) / deviation).contiguous(), y

    parts = (x[:rows], y[:rows]), (x[rows:][:2000], y[rows:][:2000]), (test_x, test_y)
    corrupted = corrupt_in_turn(test_x[:_CORRUPTED]), test_y[:_CORRUPTED]
    return Task(build, *(prepared(*part) for part in (*parts, corrupted)))


def _four_layers(channels: int, classes: int, widths: Sequence[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for width, stride in zip(widths, (2, 1, 2, 1), strict=True):
        layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width)]
        layers, channels = [*layers, nn.ReLU()], width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def fashion(_: Path) -> Task:
    return _images(partial(_four_layers, 1, 10, (16, 32, 32, 64)), fashion_mnist(), 5000, 14)


def fashion_mlp(_: Path) -> Task:
    return _images(partial(mlp, 196, 128, 128, 10), fashion_mnist(), 5000, 14)


def overfitted(folder: Path) -> Task:
    return _images(partial(_four_layers, 3, 100, (16, 32, 64, 96)), cifar_100(folder), 6000, 16)


def augmented(folder: Path) -> Task:
    build = partial(CifarResNet, 8, 100, strides=(2, 1, 2, 2))
    task = _images(build, cifar_100(folder), 6000, 16)
    task.augment = shift_and_flip
    return task


def _twenty_classes(folder: Path) -> list[Rows]:
    return [(x[y % 5 == 0], y[y % 5 == 0] // 5) for x, y in cifar_100(folder)]


def residual(folder: Path, depth: int, *, as_identity: bool = False) -> Task:
    """``as_identity`` starts each block's last gain at zero (Goyal et al., 2017)."""

    def build() -> nn.Module:
        net = CifarResNet(depth, 20, widths=(16, 16, 24, 32), strides=(2, 1, 2, 2))
        for block in net.blocks if as_identity else ():
            nn.init.zeros_(block.branch[-1].weight)
        return net

    return _images(build, _twenty_classes(folder), 2000, 16)


def pretrained_resnet(folder: Path) -> Task:
    import timm

    build = partial(timm.create_model, "resnet18.a1_in1k", pretrained=True, num_classes=20)
    return _images(build, _twenty_classes(folder), 1500, 48)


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


def pretrained_text(folder: Path, every: int = 5, count: int = 900) -> Task:
    """So many sentences, of one intent in ``every``."""
    from transformers import AutoTokenizer

    parts = json.loads((folder / "clinc150" / "data_small.json").read_text())
    intents = sorted({intent for _, intent in parts["train"]})[::every]
    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def encode(pairs: list[Any]) -> Rows:
        texts = [text for text, _ in pairs]
        labels = [intents.index(intent) for _, intent in pairs]
        tokens = tokenizer(texts, padding=True, return_tensors="pt").input_ids
        return tokens, torch.tensor(labels)

    def known(name: str) -> list[Any]:
        return [pair for pair in parts[name] if pair[1] in intents]

    def by_length(pairs: list[Any]) -> Rows:
        return encode(sorted(pairs, key=lambda pair: len(pair[0])))

    x, y = encode(known("train"))
    rows = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:count]
    rest = by_length(known("val")), by_length(known("test"))
    return Task(partial(Padded, len(intents)), (x[rows], y[rows]), *rest)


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

    return Task(build, (x[:1500], y[:1500]), (x[3000:5000], y[3000:5000]), (x[5000:], y[5000:]))


def concrete(folder: Path, split: int) -> Task:
    """A standard split, standardised. A quarter of its training rows are for validation."""
    source = folder / "uci" / "concrete" / "data"
    table = torch.tensor(np.loadtxt(source / "data.txt")).float()
    train, test = (
        torch.tensor(np.loadtxt(source / f"index_{part}_{split}.txt")).long()
        for part in ("train", "test")
    )
    table = (table - table[train].mean(0)) / table[train].std(0)
    parts = *train.tensor_split([3 * len(train) // 4]), test
    return Task(partial(mlp, 8, 64, 64, 1), *((table[i, :-1], table[i, -1]) for i in parts))


@dataclass(frozen=True)
class Setting:
    """A ``full`` one has an ensemble, the rivals, other rates and the ablation too.

    With ``splits``, ``load`` takes a split's number too, and each score is their mean.
    """

    title: str
    load: Callable[..., Task]
    epochs: int
    lr: float = 0.01
    batch_size: int = 128
    full: bool = True
    pretrained: bool = False
    splits: int = 0

    def tasks(self, folder: Path) -> list[Task]:
        return [self.load(folder, split) for split in range(self.splits)] or [self.load(folder)]


_FINE_TUNED: dict[str, Any] = {"batch_size": 32, "full": False, "pretrained": True}
SETTINGS = {
    "signals": Setting("MNIST-1D", signals, 40),
    "fashion": Setting("Fashion-MNIST", fashion, 20),
    "overfitted": Setting("CIFAR-100, overfitted", overfitted, 20),
    "augmented": Setting("CIFAR-100, augmented", augmented, 15),
    "resnet32": Setting("ResNet-32", partial(residual, depth=32), 25),
    "concrete": Setting("Concrete (a table)", concrete, 200, splits=10),
    "fashion-mlp": Setting("Fashion-MNIST, MLP", fashion_mlp, 30),
    "resnet110": Setting(
        "ResNet-110", partial(residual, depth=110, as_identity=True), 15, full=False
    ),
    "minilm": Setting("Pretrained MiniLM", pretrained_text, 4, 4e-4, **_FINE_TUNED),
    "minilm-few": Setting(
        "MiniLM, fewer rows", partial(pretrained_text, every=3, count=700), 4, 4e-4, **_FINE_TUNED
    ),
    "resnet18": Setting("Pretrained ResNet-18", pretrained_resnet, 4, 1e-3, **_FINE_TUNED),
}
