"""R-hat and effective sample sizes of rank-normalised, split chains (Vehtari and others, 2021)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK = 2**22


class Convergence(NamedTuple):
    """Each scalar's R-hat, and the effective sizes of its draws and of their folded values."""

    r_hat: Tensor
    bulk: Tensor
    tail: Tensor


def convergence(draws: Tensor) -> Convergence:
    """Those of ``draws`` [chains, at least 4 draws, D]."""
    half = draws.shape[1] // 2
    halves = torch.cat([draws[:, :half], draws[:, -half:]])
    blocks = halves.split(max(_BLOCK // (len(halves) * half), 1), 2)
    return Convergence(*map(torch.cat, zip(*map(_of_block, blocks), strict=True)))


def _of_block(chains: Tensor) -> Convergence:
    flat = chains.flatten(0, 1).T.contiguous()
    folded = (flat - flat.median(1, keepdim=True).values).abs()
    (first, bulk), (second, tail) = (
        _measures(_scores(each).view(len(flat), *chains.shape[:2])) for each in (flat, folded)
    )
    return Convergence(first.maximum(second), bulk, tail)


def _scores(values: Tensor) -> Tensor:
    """Each row's ranks as the normal's quantiles. Ties, as of a chain that stays put, share one."""
    ordered, order = values.sort(1)
    starts = functional.pad(ordered[:, 1:] != ordered[:, :-1], (1, 0), value=True)
    ranks = (torch.arange(values.shape[1]) * starts).cummax(1).values
    scores = torch.special.ndtri((torch.arange(values.shape[1]) + 0.625) / (values.shape[1] + 0.25))
    return torch.empty_like(scores.expand_as(values)).scatter(1, order, scores[ranks])


def _measures(scores: Tensor) -> tuple[Tensor, Tensor]:
    """R-hat and the effective size of ``scores`` [D, chains, draws], by Geyer's rule."""
    _, chains, count = scores.shape
    means = scores.mean(2, keepdim=True)
    power = torch.fft.rfft(scores - means, 2 * count).abs().square().mean(1)
    covariances = torch.fft.irfft(power)[:, : count // 2 * 2] / count
    within = covariances[:, :1] * count / (count - 1)
    total = covariances[:, :1] + means.var(1)
    correlations = 1 - (within - covariances) / total
    correlations[:, 0] = 1
    pairs = correlations.unflatten(1, (-1, 2)).sum(2).clamp_min(0).cummin(1).values
    time = (2 * pairs.sum(1) - 1).clamp_min(1 / math.log10(chains * count))
    return (total / within)[:, 0].sqrt().nan_to_num(math.inf), (chains * count / time).nan_to_num(0)
