"""Score a lifted fit on some rows, without disturbing the run that trains it."""

from statistics import fmean

import torch

from .._data import Batches
from .._fits import Draws, Fit, HeldOut, Plan, Score
from ._checkpoint import randomness_kept

Scores = dict[str, Score]
"""For each head that the network gives in evaluation."""


@torch.no_grad()
def scores(fit: Fit, rows: Batches, draws: int | None, *, tempered: bool = False) -> Scores:
    """With ``tempered``, at the best temperature."""
    with randomness_kept(rows.generator, seed=0):
        return {s: HeldOut(fit, rows, draws, s).score(tempered=tempered) for s in heads(fit, rows)}


def heads(fit: Fit, rows: Batches) -> list[str]:
    assert fit.lifted is not None
    names = list(fit.lifted.likelihood.heads())
    return names if len(names) == 1 else Draws(fit, 1, Plan(0)).sites(rows.first().args)


def total(found: Scores) -> float:
    return sum(score.nll for score in found.values())


def gap(held: Scores, trained: Scores) -> float:
    """How far the fit overfits, from 0 to 1: the share of new rows' error that its own lack."""
    each = [held[s].gap_to(trained[s]) for s in held if held[s].targets and trained[s].targets]
    return fmean(each or [0.0])
