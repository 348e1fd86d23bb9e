"""Image data sets, split into training, validation and test parts. Pixels lie in [0, 1]."""

import gzip
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, Subset

DATASETS = ("fashion-mnist", "digits", "cifar10", "cifar100", "folder")
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
"""Where Debian's package dataset-fashion-mnist puts the files."""


class Images(Dataset):
    """Images held as bytes. A whole batch is fetched, and augmented, at once."""

    def __init__(self, x: Tensor, y: Tensor, *, augment: bool = False) -> None:
        self.x, self.y, self.augment = x, y.long(), augment

    def __len__(self) -> int:
        return len(self.y)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        x = self.x[rows] / 255
        return (shift_and_flip(x) if self.augment else x), self.y[rows]


@dataclass
class Splits:
    train: Any
    validation: Any
    test: Any
    num_classes: int
    channels: int
    size: int


def shift_and_flip(x: Tensor) -> Tensor:
    """Move each image by up to a fourteenth of its side, and mirror half of them."""
    count, _, size, _ = x.shape
    reach = max(size // 14, 1)
    rows, columns = torch.randint(2 * reach + 1, (2, count, 1)) + torch.arange(size)
    columns = torch.where(torch.rand(count, 1) < 0.5, columns.flip(1), columns)
    padded = functional.pad(x, (reach,) * 4)
    moved = padded[torch.arange(count)[:, None, None], :, rows[:, :, None], columns[:, None, :]]
    return moved.permute(0, 3, 1, 2).contiguous()


def loader(data: Any, batch_size: int, *, shuffle: bool = False, workers: int = 0) -> DataLoader:
    if isinstance(data, Images):
        return DataLoader(data, batch_size, shuffle, collate_fn=tuple)
    return DataLoader(data, batch_size, shuffle, num_workers=workers)


def batches(data: Any, batch_size: int = 250) -> Iterator[tuple[Tensor, Tensor]]:
    yield from loader(data, batch_size)


def load_splits(
    name: str,
    root: Path | None,
    *,
    num_train: int | None,
    num_validation: int,
    augment: bool,
    size: int = 224,
) -> Splits:
    """Validation rows come from the end of the training set.

    With ``num_train=None`` every training row is used, and the validation rows are taken from
    the test set instead, which then leaves them out.
    """
    if name == "folder":
        return _folder(_required(root), num_train, num_validation, augment, size)
    (x, y), (test_x, test_y) = _arrays(name, root)
    if num_train is None:
        validation = Images(test_x[-num_validation:], test_y[-num_validation:])
        test_x, test_y = test_x[:-num_validation], test_y[:-num_validation]
    else:
        _check_room(num_train, num_validation, len(y))
        validation = Images(x[-num_validation:], y[-num_validation:])
    train = Images(x[:num_train], y[:num_train], augment=augment)
    return Splits(train, validation, Images(test_x, test_y), int(y.max()) + 1, *x.shape[1:3])


def _check_room(num_train: int, num_validation: int, available: int) -> None:
    if num_train + num_validation > available:
        raise ValueError(
            f"{num_train} training and {num_validation} validation images are more than the "
            f"{available} there are. Lower --train or --validation."
        )


def _required(root: Path | None) -> Path:
    if root is None:
        raise ValueError("This data set needs --data, the folder that holds it.")
    return root


def _arrays(name: str, root: Path | None) -> list[tuple[Tensor, Tensor]]:
    if name == "fashion-mnist":
        folder = root or FASHION_MNIST
        return [
            (
                _idx(folder, f"{part}-images-idx3-ubyte")[:, None],
                _idx(folder, f"{part}-labels-idx1-ubyte"),
            )
            for part in ("train", "t10k")
        ]
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
        x = (torch.tensor(digits.images) * 255 / 16).byte()[order, None]
        y = torch.tensor(digits.target)[order]
        return [(x[:-297], y[:-297]), (x[-297:], y[-297:])]
    from torchvision.datasets import CIFAR10, CIFAR100

    source = {"cifar10": CIFAR10, "cifar100": CIFAR100}[name]
    parts = [source(_required(root), train, download=True) for train in (True, False)]
    return [
        (torch.tensor(part.data).permute(0, 3, 1, 2).contiguous(), torch.tensor(part.targets))
        for part in parts
    ]


def _idx(folder: Path, stem: str) -> Tensor:
    """An IDX file of unsigned bytes, compressed or not."""
    path = next((p for p in (folder / f"{stem}.gz", folder / stem) if p.exists()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has no {stem}.gz. Install Debian's dataset-fashion-mnist, or pass --data."
        )
    raw = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = np.frombuffer(raw, ">u4", raw[3], 4)
    values = np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape))
    if raw[:3] != b"\0\0\x08" or len(values) != shape.prod():
        raise ValueError(f"{path} is not a whole IDX file of bytes.")
    return torch.tensor(values.reshape(shape))


def image_folder(root: Path, size: int, *, augment: bool) -> Any:
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    if augment:
        steps = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    else:
        steps = [transforms.Resize(size * 8 // 7), transforms.CenterCrop(size)]
    return ImageFolder(root, transforms.Compose([*steps, transforms.ToTensor()]))


def _folder(
    root: Path, num_train: int | None, num_validation: int, augment: bool, size: int
) -> Splits:
    """``root/train`` and ``root/val``, with one folder for each class, as ImageNet is laid out."""
    train = image_folder(root / "train", size, augment=augment)
    test = image_folder(root / "val", size, augment=False)
    if train.classes != test.classes:
        raise ValueError(f"{root}/train and {root}/val must have the same class folders.")
    generator = torch.Generator().manual_seed(0)  # The files are in order of class.
    rows, test_rows = (torch.randperm(len(d), generator=generator).tolist() for d in (train, test))
    if num_train is None:
        validation = Subset(test, test_rows[-num_validation:])
        test_rows = test_rows[:-num_validation]
    else:
        _check_room(num_train, num_validation, len(rows))
        validation = Subset(
            image_folder(root / "train", size, augment=False), rows[-num_validation:]
        )
    parts = Subset(train, rows[:num_train]), validation, Subset(test, test_rows)
    return Splits(*parts, len(train.classes), 3, size)
