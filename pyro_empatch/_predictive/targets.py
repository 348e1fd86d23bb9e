"""Targets in the shape and type that a distribution expects."""

import torch
from torch import Tensor
from torch.distributions import Distribution


def unwrap(distribution: Distribution) -> Distribution:
    """The distribution inside any ``to_event`` wrappers."""
    while isinstance(distribution, torch.distributions.Independent):
        distribution = distribution.base_dist
    return distribution


def match_targets(y: Tensor, distribution: Distribution) -> Tensor:
    """``y`` in the shape and type of a sample. Only dimensions of size 1 may differ."""
    base = unwrap(distribution)
    labels = isinstance(base, torch.distributions.Categorical)
    y = reshape_targets(y, distribution.batch_shape + distribution.event_shape, labels)
    if labels:
        return y.long()
    if y.is_floating_point():
        return y
    parameters = (v for v in vars(base).values() if isinstance(v, Tensor) and v.is_floating_point())
    return y.to(next((p.dtype for p in parameters), torch.get_default_dtype()))


def reshape_targets(y: Tensor, shape: tuple[int, ...], labels: bool = False) -> Tensor:
    if y.shape == shape:
        return y
    if [n for n in y.shape if n != 1] != [n for n in shape if n != 1]:
        hint = " Labels are class numbers, and lift's class_dim locates the classes." * labels
        raise ValueError(
            f"The targets have shape {tuple(y.shape)}, but the model predicts shape "
            f"{tuple(shape)}. Give one target for each prediction.{hint}"
        )
    return y.reshape(shape)


def check_labels(y: Tensor, num_classes: int) -> None:
    if y.dtype == torch.long and y.numel() and int(y.min()) >= 0 and int(y.max()) < num_classes:
        return
    bad = (y < 0) | (y.double() >= num_classes)
    if y.is_floating_point():
        bad |= y != y.round()
    if bad.any():
        raise ValueError(
            f"The label {y[bad][0].item()!r} is out of range: with {num_classes} classes, labels "
            f"are whole numbers from 0 to {num_classes - 1}. Recode them, or add outputs."
        )
