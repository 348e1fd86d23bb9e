"""Common corruptions at severities 1 to 5, after Hendrycks and Dietterich (2019).

The kinds are theirs; the code and the strengths are our own, and scale with the image's side.
"""

import io
import itertools
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

SEVERITIES = (1, 2, 3, 4, 5)


def gaussian_noise(x: Tensor, level: int) -> Tensor:
    return x + 0.04 * level * torch.randn_like(x)


def shot_noise(x: Tensor, level: int) -> Tensor:
    photons = 120 / 2**level
    return torch.poisson(x * photons) / photons


def impulse_noise(x: Tensor, level: int) -> Tensor:
    hit = torch.rand_like(x) < 0.015 * level
    return torch.where(hit, torch.rand_like(x).round(), x)


def _filter(x: Tensor, kernel: Tensor) -> Tensor:
    rows, columns = (side // 2 for side in kernel.shape)
    padded = functional.pad(x, (columns, columns, rows, rows), mode="replicate")
    weight = (kernel / kernel.sum()).expand(x.shape[1], 1, -1, -1)
    return functional.conv2d(padded, weight, groups=x.shape[1])


def gaussian_blur(x: Tensor, level: int) -> Tensor:
    sigma = (0.3 + 0.2 * level) * x.shape[-1] / 28
    reach = int(3 * sigma) + 1
    line = torch.exp(-0.5 * (torch.arange(-reach, reach + 1) / sigma) ** 2)
    return _filter(_filter(x, line[None]), line[:, None])


def motion_blur(x: Tensor, level: int) -> Tensor:
    half = (0.5 + 0.5 * level) * x.shape[-1] / 28
    offsets = torch.arange(-int(half) - 1, int(half) + 2)
    return _filter(x, (half + 0.5 - offsets.abs()).clamp(1e-6, 1)[None])


def contrast(x: Tensor, level: int) -> Tensor:
    mean = x.mean((2, 3), keepdim=True)
    return mean + (x - mean) * (1 - 0.15 * level)


def brightness(x: Tensor, level: int) -> Tensor:
    return x + 0.07 * level


def pixelate(x: Tensor, level: int) -> Tensor:
    side = max(round(x.shape[-1] * (0.9 - 0.11 * level)), 1)
    small = functional.interpolate(x, side, mode="area")
    return functional.interpolate(small, x.shape[-2:], mode="nearest-exact")


def jpeg(x: Tensor, level: int) -> Tensor:
    def compress(image: np.ndarray) -> np.ndarray:
        file = io.BytesIO()
        Image.fromarray(image.squeeze()).save(file, "JPEG", quality=(40, 25, 15, 10, 5)[level - 1])
        return np.array(Image.open(file)).reshape(image.shape)

    images = (x * 255).round().byte().permute(0, 2, 3, 1).numpy()
    return torch.tensor(np.stack([compress(image) for image in images])).permute(0, 3, 1, 2) / 255


def rotate(x: Tensor, level: int) -> Tensor:
    angle = torch.deg2rad(5.0 * level * (2 * torch.randint(2, (len(x),)) - 1))
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    matrix = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrix, list(x.shape), align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False)


CORRUPTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    function.__name__: function
    for function in (
        gaussian_noise,
        shot_noise,
        impulse_noise,
        gaussian_blur,
        motion_blur,
        contrast,
        brightness,
        pixelate,
        jpeg,
        rotate,
    )
}


def corrupt(x: Tensor, name: str, level: int, seed: int = 0) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return CORRUPTIONS[name](x, level).clamp(0, 1).contiguous()


def corrupt_in_turn(x: Tensor) -> Tensor:
    """Every image once, each under the next of the 50 pairs of corruption and severity."""
    x, cells = x.clone(), list(itertools.product(CORRUPTIONS, SEVERITIES))
    for i, (name, level) in enumerate(cells[: len(x)]):
        x[i :: len(cells)] = corrupt(x[i :: len(cells)], name, level, i)
    return x
