"""``Snapshots``: copies of a fit along its run, to gather into an ensemble."""

from .._core.foreign import copy_with_guides
from .._program.arguments import Model
from ..network.store import unique_name
from .options import Epoch


class Snapshots:
    """A callback that copies the model and guide after every ``every``-th epoch.

    The first ``after`` epochs are left out. Train at a constant rate (``scheduler=None``), and
    pass ``snapshots.fits`` to ``gather``. The copies live in memory, not in a checkpoint.
    """

    def __init__(self, every: int = 1, *, after: int = 0) -> None:
        if every < 1:
            raise ValueError(f"every must be at least 1, not {every!r}.")
        self.every, self.after = every, after
        self.fits: list[tuple[Model, Model]] = []

    def __call__(self, epoch: Epoch) -> None:
        done = epoch.number + 1 - self.after
        if done > 0 and done % self.every == 0:
            self.fits.append(copy_with_guides((epoch.model, epoch.guide), {}, unique_name))
