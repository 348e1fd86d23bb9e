"""Image data with pixels in [0, 1], and their augmentation."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's package dataset-fashion-mnist puts the files."""
Rows = tuple[Tensor, Tensor]


def fashion_mnist(folder: Path = FASHION_MNIST) -> tuple[Rows, Rows]:
    """The training and the test images [N, 1, 28, 28], with their labels."""
    train, test = (
        (
            _idx(folder, f"{part}-images-idx3-ubyte")[:, None] / 255,
            _idx(folder, f"{part}-labels-idx1-ubyte").long(),
        )
        for part in ("train", "t10k")
    )
    return train, test


def cifar_100(folder: Path) -> tuple[Rows, Rows]:
    """The training and the test images [N, 3, 32, 32] of ``folder``/cifar-100/subset.npz."""
    arrays = np.load(folder / "cifar-100" / "subset.npz")
    train, test = (
        (
            torch.tensor(arrays[f"x_{part}"]).permute(0, 3, 1, 2) / 255,
            torch.tensor(arrays[f"y_{part}"]).long(),
        )
        for part in ("train", "test")
    )
    return train, test


def shift_and_flip(x: Tensor, reach: int = 2) -> Tensor:
    """Move each image by up to ``reach`` pixels, and mirror half of them."""
    count, _, size, _ = x.shape
    rows, columns = torch.randint(2 * reach + 1, (2, count, 1)) + torch.arange(size)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(x, (reach,) * 4)
    moved = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return moved.permute(0, 3, 1, 2).contiguous()


def _idx(folder: Path, stem: str) -> Tensor:
    """A compressed IDX file of unsigned bytes."""
    if not (path := folder / f"{stem}.gz").exists():
        raise FileNotFoundError(f"There is no {path}. Install Debian's dataset-fashion-mnist.")
    raw = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(raw, ">u4", raw[3], 4)
    return torch.tensor(np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape)).reshape(shape))
