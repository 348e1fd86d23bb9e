"""What every method is given alike: the data, the network, the prior and the epochs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from models import CifarResNet, PyramidNet, mlp, torchvision_resnet

from .data import Splits, loader

NETWORKS = "small[DEPTH], mlp, cifar-resnetDEPTH, pyramidnetDEPTH or resnetDEPTH (torchvision's)"


class Standardise(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - 0.3) / 0.35


@dataclass
class Problem:
    name: str
    splits: Splits
    network: str
    epochs: int
    batch_size: int = 128
    weight_decay: float | None = None
    device: str = "cpu"
    workers: int = 0

    @property
    def decay(self) -> float:
        """The L2 factor on the mean loss; by default that of a standard normal prior."""
        return self.weight_decay or 1 / len(self.splits.train)

    @property
    def prior_scale(self) -> float:
        return (self.decay * len(self.splits.train)) ** -0.5

    def train_loader(self) -> Any:
        return loader(self.splits.train, self.batch_size, shuffle=True, workers=self.workers)

    def build(self, dropout: float = 0.0, head_dropout: float = 0.0) -> nn.Module:
        splits = self.splits
        shape = splits.num_classes, splits.channels
        kind = self.network.rstrip("0123456789")
        depth = int(self.network.removeprefix(kind) or 0)
        rates: dict[str, Any] = {"dropout": dropout, "head_dropout": head_dropout}
        net: nn.Module
        if kind == "small":
            strides = (2, 2, 2) if splits.size > 16 else (1, 2, 2)
            net = CifarResNet(depth or 6, *shape, widths=(16, 32, 64), strides=strides, **rates)
        elif kind == "mlp":
            sizes = splits.channels * splits.size**2, 128, 128, splits.num_classes
            net = mlp(*sizes, batch_norm=True, dropout=max(dropout, head_dropout))
        elif kind == "cifar-resnet":
            net = CifarResNet(depth, *shape, **rates)
        elif kind == "pyramidnet":
            net = PyramidNet(depth, *shape, **rates)
        elif kind == "resnet":
            net = torchvision_resnet(depth, *shape, head_dropout=head_dropout)
        else:
            raise ValueError(f"The network must be {NETWORKS}, not {self.network!r}.")
        return nn.Sequential(Standardise(), net).to(torch.device(self.device))
