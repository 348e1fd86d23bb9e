"""How long to train, and which of two networks, as held-out rows decide.

A run is a ladder of calls of ``fit``, each twice as long as the last and with its own annealing.
So every rung is a finished fit that can be judged, and no length has to be guessed.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from tqdm.auto import tqdm

from .. import EnsemblePatchGuide, fit
from ..network import LiftedModel
from .optimiser import Soap
from .rows import Rows

Pair = tuple[LiftedModel, EnsemblePatchGuide]
_WARM_UP, _USUAL_MOST, _FEW_ROWS, _MANY_ROWS = 0.05, 1600, 2000, 5000
_TOLERANCE, _PRICE = 0.02, 0.2
_ENOUGH, _ALL_OTHERS = 190, 4


class Candidate(NamedTuple):
    """A network to try, with its prior and its training."""

    embedded: bool
    soap: bool
    prior_scale: float
    fewest_steps: int
    rate: float
    batch_size: int


DETAILED = Candidate(True, True, 5.0, 45, 0.015, 512)
SPARSE = Candidate(True, False, 0.3, 90, 0.015, 512)
SMOOTH = Candidate(False, False, 1.0, 22, 0.01, 256)
"""Where the detailed network overfits, a strong prior can switch inputs off, or on few rows a
smooth network can win. SOAP learns fine detail as soon as coarse, so those two keep to Adam."""


@dataclass(frozen=True)
class _Rung:
    candidate: Candidate
    nll: float
    steps: int
    before: Pair
    after: Pair


def longest_rung(rows: int) -> int:
    return round(min(max(6 * rows, 100), _USUAL_MOST) * max(rows / 10_000, 1) ** 0.5)


class Trial(NamedTuple):
    pair: Pair
    train: Rows
    held: Rows


class Winner(NamedTuple):
    """``pair`` has seen all rows. It has the calibration of the first of ``trials``.

    The others repeat its training without other rows, and are trained only when they are read.
    """

    pair: Pair
    trials: Iterator[Trial]
    steps: int


@dataclass(frozen=True)
class Search:
    """``calibrate`` returns the NLL that it reaches, and ``most`` is the longest rung."""

    build: Callable[[Rows, Candidate], Pair]
    calibrate: Callable[[Pair, Rows], float]
    most: int
    bar: tqdm

    def run(
        self, rows: Rows, splits: Iterator[tuple[Rows, Rows]], *, every_split: bool = False
    ) -> Winner:
        """The best rung, trained again on all rows, with trials on ``every_split`` or a few."""
        train, held = next(splits)
        self.bar.total = 3 * self.most
        best = self._climb(DETAILED, train, held, self.most)
        few, rank = len(train.y) < _FEW_ROWS, self._ladder(DETAILED).index(best.steps)
        if rank < (4 if few else 3 if len(train.y) < _MANY_ROWS else 1):
            other = self._climb(SMOOTH if few else SPARSE, train, held, self.most // 4)
            # On many rows it is the slower, so it has to win by more than a near tie.
            best = other if other.nll + (0 if few else _near(held)) < best.nll else best
        self.bar.total = self.bar.n + best.steps
        self._train(best.before, rows, best.candidate, best.steps)
        best.before[0].likelihood = best.after[0].likelihood
        best.before[0].num_data = len(rows.y)

        def trials() -> Iterator[Trial]:
            """Until enough rows or groups have been held out, or they have taken ``most`` steps."""
            yield Trial(best.after, train, held)
            ladder = [steps for steps in self._ladder(best.candidate) if steps <= best.steps]
            more = min(_ENOUGH // len(held.units.unique()), self.most // (3 * best.steps))
            ladder = ladder[-1:] if every_split and more < _ALL_OTHERS else ladder
            for kept, left in islice(splits, _ALL_OTHERS if every_split else more):
                self.bar.total += sum(ladder)
                pair = self.build(kept, best.candidate)
                for steps in ladder:
                    self._train(pair, kept, best.candidate, steps)
                yield Trial(pair, kept, left)

        return Winner(best.before, trials(), best.steps)

    def _ladder(self, candidate: Candidate) -> list[int]:
        halvings = min(max(int(math.log2(self.most / candidate.fewest_steps)), 0), 6)
        return [math.ceil(self.most / 2**power) for power in range(halvings, -1, -1)]

    def _climb(self, candidate: Candidate, train: Rows, held: Rows, most: int) -> _Rung:
        """The best rung of one candidate's ladder.

        A longer rung wins a near tie, since it gains more from the rows that are added at last.
        The climb ends when the last rung, or on few rows the last two, gained less than they cost.
        """
        pair, best, lowest = self.build(train, candidate), None, [math.inf] * 2
        patience = 2 if len(train.y) < _FEW_ROWS else 1
        for steps in self._ladder(candidate):
            before = copy.deepcopy(pair)
            self._train(pair, train, candidate, steps)
            nll = self.calibrate(pair, held)
            lowest.append(min(lowest[-1], nll))
            if best is None or nll < lowest[-1] + _near(held):
                best = _Rung(candidate, nll, steps, before, copy.deepcopy(pair))
            price = _PRICE * steps / max(self.most, _USUAL_MOST)
            if steps >= most or lowest[-1 - patience] - lowest[-1] < price:
                break
        assert best is not None
        return best

    def _train(self, pair: Pair, rows: Rows, candidate: Candidate, steps: int) -> None:
        size = min(max(len(rows.y) // 20, candidate.batch_size), 1024)
        if len(rows.y) > steps * size:  # Less than one epoch.
            rows = rows.take(torch.randperm(len(rows.y))[: steps * size])
        pair[0].num_data = count = len(rows.y)
        batches = max(round(count / size), 1)
        epochs = max(round(steps / batches), 1)
        layers = [layer for layer in pair[0].net.modules() if isinstance(layer, nn.Linear)]

        def optimiser(groups: list[dict[str, object]]) -> Soap:
            made = Soap(
                groups,
                [layer.weight for layer in layers[:-1] if candidate.soap],
                candidate.rate,
            )
            made.register_step_post_hook(lambda *_: self.bar.update() and None)
            return made

        fit(
            *pair,
            rows.data,
            epochs=epochs,
            batch_size=math.ceil(count / batches),
            optimizer=optimiser,
            scheduler=partial(LambdaLR, lr_lambda=partial(_factor, epochs * batches)),
            holdout=None,
            average=False,
            doubt=False,
            distributed=False,
            progress=False,
        )


def _near(held: Rows) -> float:
    """The difference in NLL that counts as a near tie."""
    return _TOLERANCE * min(100 / len(held.y), 1) ** 0.5


def _factor(steps: int, step: int) -> float:
    return min((step + 1) / (_WARM_UP * steps), 1) * (1 + math.cos(math.pi * step / steps)) / 2
