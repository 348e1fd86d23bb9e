"""The additive PyramidNet of Han, Kim and Kim (2017), whose width grows at every block."""

from torch import Tensor, nn
from torch.nn import functional

from .resnet import blocks_per_stage, conv_norm


class PyramidBlock(nn.Module):
    def __init__(self, fan_in: int, fan_out: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            nn.BatchNorm2d(fan_in),
            *conv_norm(fan_in, fan_out, 3, stride),
            nn.ReLU(inplace=True),
            nn.Dropout2d(dropout),
            *conv_norm(fan_out, fan_out, 3),
        )
        self.pool = nn.AvgPool2d(stride, ceil_mode=True) if stride > 1 else nn.Identity()
        self.new_channels = fan_out - fan_in

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + functional.pad(self.pool(x), (0, 0, 0, 0, 0, self.new_channels))


class PyramidNet(nn.Module):
    """The depth is 6n + 2, and the width rises evenly from 16 to 16 + ``alpha``."""

    def __init__(
        self,
        depth: int = 110,
        num_classes: int = 10,
        in_channels: int = 3,
        *,
        alpha: int = 48,
        stem_stride: int = 1,
        dropout: float = 0.0,
        head_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        count = blocks_per_stage(depth, 3)
        widths = [16 + round(alpha * i / (3 * count)) for i in range(3 * count + 1)]
        self.stem = nn.Sequential(*conv_norm(in_channels, 16, 3, stem_stride))
        self.blocks = nn.Sequential()
        for i in range(3 * count):
            stride = 2 if i in (count, 2 * count) else 1
            self.blocks.append(PyramidBlock(widths[i], widths[i + 1], stride, dropout))
        self.norm = nn.BatchNorm2d(widths[-1])
        self.drop = nn.Dropout(head_dropout)
        self.fc = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.drop(self.norm(self.blocks(self.stem(x))).relu_().mean((2, 3))))
