"""An estimator works on the CPU, with a seed of its own and no effect on torch's generator."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from sklearn.utils import check_random_state

RandomState = int | np.random.RandomState | None
_GENERATOR = threading.RLock()


def on_the_cpu() -> AbstractContextManager[object]:
    """A device's context slows every operation, so it is entered only where it is needed."""
    return nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")


@contextmanager
def seeded(random_state: RandomState) -> Iterator[None]:
    """Run on the CPU with torch's generator seeded, and then restore it."""
    with _GENERATOR, on_the_cpu(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(check_random_state(random_state).randint(2**31)))
        yield
