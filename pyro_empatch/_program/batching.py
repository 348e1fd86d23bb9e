"""Run a model on its draws together under ``vmap``, or one at a time where that is refused."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyro
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._core.foreign import vectorised_dirichlet, vectorised_enumeration
from .._core.processes import GLOBAL_STATE
from .._core.tensors import map_tensors
from .._core.vectorising import FreshForEachDraw, footprint
from .calling import lifted_in
from .groups import without_whole_plates
from .program import Sample

Variables = dict[str, dict[str, Tensor]]
"""Tensors by group and by name."""
_CHUNK_BYTES, _MOST_TOGETHER = 2**27, 4096
"""All that a chunk's run may allocate, most of which it frees on the way, and its most draws."""


def run_together(
    run: Callable[[Sample], Variables], samples: Iterable[Sample]
) -> Iterator[tuple[Sequence[Sample], Variables]]:
    """Chunks of the ``samples``, each with what ``run`` gives for them, stacked.

    A program's first draw runs alone, with all of Pyro's checks, and shows how many fit in memory.
    """
    for _, of_program in itertools.groupby(samples, lambda sample: sample.program):
        first = next(of_program)
        size = 1
        if _can_be_mapped(first):
            size = min(_CHUNK_BYTES // (footprint(partial(run, first)).nbytes + 1), _MOST_TOGETHER)
        yield [first], map_tensors(lambda tensor: tensor[None], run(first))
        while chunk := list(itertools.islice(of_program, max(size, 1))):
            if size > 1 and (variables := _mapped(run, chunk)) is not None:
                yield chunk, variables
                continue
            size = 1
            for sample in chunk:
                yield [sample], map_tensors(lambda tensor: tensor[None], run(sample))


def _can_be_mapped(sample: Sample) -> bool:
    """Whether its values are all of a draw. A network would gain nothing by it."""
    if lifted_in(sample.program.model) is not None:
        return False
    nodes = () if sample.trace is None else without_whole_plates(sample.trace).nodes.values()
    return not any(map(site_is_subsample, nodes))


def _mapped(run: Callable[[Sample], Variables], chunk: Sequence[Sample]) -> Variables | None:
    def one(number: Tensor, values: dict[str, Tensor]) -> Variables:
        with FreshForEachDraw(number):
            return run(replace(chunk[0], values=values, trace=None))

    values = {
        name: torch.stack([sample.values[name] for sample in chunk]) for name in chunk[0].values
    }
    with (
        GLOBAL_STATE,
        pyro.validation_enabled(False),  # vmap cannot read values.
        vectorised_dirichlet(),
        vectorised_enumeration(),
        warnings.catch_warnings(action="ignore"),
    ):
        try:
            return torch.func.vmap(one, randomness="different")(torch.arange(len(chunk)), values)
        except Exception:  # Whatever vmap cannot run, a plain loop still may.
            return None
