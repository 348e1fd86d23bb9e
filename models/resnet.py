"""The CIFAR-style residual network of He, Zhang, Ren and Sun (2016)."""

from collections.abc import Sequence

from torch import Tensor, nn


def conv_norm(fan_in: int, fan_out: int, size: int, stride: int = 1) -> list[nn.Module]:
    return [
        nn.Conv2d(fan_in, fan_out, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(fan_out),
    ]


def blocks_per_stage(depth: int, stages: int) -> int:
    """Depth counts the stem, two convolutions a block, and the output layer."""
    blocks, rest = divmod(depth - 2, 2 * stages)
    if rest or blocks < 1:
        raise ValueError(f"With {stages} stages the depth must be {2 * stages}n + 2, not {depth}.")
    return blocks


class Block(nn.Module):
    def __init__(self, fan_in: int, fan_out: int, stride: int, dropout: float) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *conv_norm(fan_in, fan_out, 3, stride),
            nn.ReLU(inplace=True),
            nn.Dropout2d(dropout),
            *conv_norm(fan_out, fan_out, 3),
        )
        reshapes = stride != 1 or fan_in != fan_out
        self.skip = nn.Sequential(*(conv_norm(fan_in, fan_out, 1, stride) if reshapes else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.skip(x)).relu_()


class CifarResNet(nn.Module):
    """With the default three stages, the depth is 6n + 2: 8, 20, 56, 110 and so on.

    ``widths`` and ``strides`` hold the stem's, then each stage's. ``dropout`` drops channels
    inside each block, and ``head_dropout`` drops the features that reach the output layer.
    """

    def __init__(
        self,
        depth: int = 20,
        num_classes: int = 10,
        in_channels: int = 3,
        *,
        widths: Sequence[int] = (16, 16, 32, 64),
        strides: Sequence[int] = (1, 1, 2, 2),
        dropout: float = 0.0,
        head_dropout: float = 0.0,
    ) -> None:
        super().__init__()
        count = blocks_per_stage(depth, len(widths) - 1)
        self.stem = nn.Sequential(
            *conv_norm(in_channels, widths[0], 3, strides[0]), nn.ReLU(inplace=True)
        )
        self.blocks = nn.Sequential()
        for before, width, stride in zip(widths[:-1], widths[1:], strides[1:], strict=True):
            self.blocks.append(Block(before, width, stride, dropout))
            self.blocks.extend(Block(width, width, 1, dropout) for _ in range(count - 1))
        self.drop = nn.Dropout(head_dropout)
        self.fc = nn.Linear(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(self.drop(self.blocks(self.stem(x)).mean((2, 3))))
