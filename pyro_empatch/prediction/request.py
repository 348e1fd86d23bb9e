"""``Request``: which draws a call wants."""

from dataclasses import dataclass

from .._core.tensors import is_count

MOST_DRAWS = 1_000_000


@dataclass(frozen=True)
class Request:
    """``count`` draws from ``seed``, with the options of ``Draws``."""

    seed: int
    count: int
    equal_weights: bool = False
    balanced: bool = True
    component: int | None = None
    noisy: bool = True
    unfamiliarity: bool = False


def check_num_samples(count: int) -> None:
    if not is_count(count):
        raise ValueError(f"num_samples must be a whole number, at least 1, not {count!r}.")
    if count > MOST_DRAWS:
        raise ValueError(f"num_samples may be at most {MOST_DRAWS:,}, not {count:,}.")
