"""The mixture guide, and ensembles of whole fits."""

from collections.abc import Iterable

from ._family import Mixture, Weights
from ._fits import Source
from ._guide import EnsemblePatchGuide, GuideEnsemble
from ._model import Model

__all__ = ["EnsemblePatchGuide", "GuideEnsemble", "gather"]


def gather(
    fits: Iterable[Source | tuple[Model, Source]], *, weights: Weights = None
) -> GuideEnsemble:
    """Gather fitted guides into one that ``predict``, ``evaluate`` and ``to_arviz`` accept.

    Each item is an autoguide, or a ``(model, guide)`` pair. Every member predicts with its own
    model, and so with its own backbone and statistics.
    """
    pairs = []
    for item in fits:
        model, guide = item if isinstance(item, tuple) else (getattr(item, "model", None), item)
        if model is None or isinstance(guide, GuideEnsemble):
            raise TypeError(
                "Each fit must be a single guide that knows its model, or a (model, guide) pair."
            )
        pairs.append((model, guide))
    if not pairs:
        raise ValueError("There is nothing to gather. Pass at least one fitted guide.")
    return GuideEnsemble(pairs, Mixture(len(pairs), weights, 0.0).weights.clone())
