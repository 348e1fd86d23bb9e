"""The bootstrap and anchors as a Pyro effect, for any model and for stock ``SVI``."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._data.tensors import tensors_in
from ..guide import EnsemblePatchGuide
from ..guide._point import log_jacobian
from ..guide._sites import Site, is_data
from ..network._calling import Model
from ._resampling import Resampling


def randomise(
    model: Model, guide: EnsemblePatchGuide, *, bootstrap: bool = False, anchor: bool = False
) -> Callable[..., Any]:
    """The model to give ``SVI`` in place of ``model``, for ``fit``'s options of the same names.

    With minibatches, tell it their row numbers: ``svi.step(x[rows], y[rows], rows=rows)``. That
    is not needed for the whole data in a fixed order, or if a plate does the subsampling.
    Predict with the original model.
    """
    if not (bootstrap or anchor):
        raise ValueError("Pass bootstrap=True, anchor=True or both.")
    resampling = Resampling(guide, bootstrap=bootstrap, anchor=anchor)

    def randomised(*args: Any, rows: Any = None, **kwargs: Any) -> Any:
        with Randomiser(
            resampling, None if rows is None else torch.as_tensor(rows), (args, kwargs)
        ):
            return model(*args, **kwargs)

    guide._drops_rows = True
    return randomised


class Randomiser(Messenger):
    def __init__(self, resampling: Resampling, rows: Tensor | None, arguments: Any) -> None:
        super().__init__()
        self.resampling, self.rows = resampling, rows
        self.lengths = {len(tensor) for tensor in tensors_in(arguments) if tensor.dim()}
        self.subsamples: dict[str, Tensor] = {}
        self.explicit: set[str] = set()

    def _pyro_sample(self, msg: Any) -> None:
        guide = self.resampling.guide
        if guide._latest[0] is None:  # An ELBO is still working out the model's plates.
            return
        if site_is_subsample(msg):
            if msg["value"] is not None:
                self.explicit.add(msg["name"])
        elif is_data(msg) and self.resampling.bootstrap:
            msg["scale"] = msg["scale"] * self.resampling.weights(self._rows_of(msg))
        elif self.resampling.anchor and msg["name"] in guide._slots:
            offset = self.resampling.offset(msg["name"], msg["fn"])
            msg["fn"] = _Anchored(msg["fn"], offset, guide._sites[msg["name"]])

    def _pyro_post_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            self.subsamples[msg["name"]] = msg["value"]

    def _rows_of(self, msg: Any) -> Tensor:
        """The row numbers, along the batch dimension that holds the rows."""
        fn, value = msg["fn"], msg["value"]
        shape = torch.broadcast_shapes(fn.batch_shape, value.shape[: value.dim() - fn.event_dim])
        frames = sorted((f for f in msg["cond_indep_stack"] if f.vectorized), key=lambda f: f.dim)
        frame = next((f for f in frames if self.rows is None or f.size == len(self.rows)), None)
        dim = -len(shape) if frame is None else frame.dim
        if not shape or (self.rows is not None and shape[dim] != len(self.rows)):
            raise ValueError(
                f"bootstrap=True cannot find the rows of the site {msg['name']!r}. Observe them "
                "in a vectorised pyro.plate, and not through to_event."
            )
        rows = self.rows
        if rows is None and frame is not None and self._picks_rows(frame):
            rows = self.subsamples[frame.name]
        if rows is None:
            if torch.as_tensor(msg["scale"]).ne(1).any():
                raise ValueError(
                    f"The site {msg['name']!r} observes a minibatch, and bootstrap=True has to "
                    "know which rows it holds. Pass their numbers: svi.step(..., rows=rows)."
                )
            rows = torch.arange(shape[dim])
        return rows.view((-1,) + (1,) * (-dim - 1))

    def _picks_rows(self, frame: Any) -> bool:
        """Whether the plate's indices are the rows, and not just a way to scale a batch."""
        subsampled = frame.full_size not in (None, frame.size)
        return subsampled and (frame.name in self.explicit or frame.size not in self.lengths)


class _Anchored(TorchDistribution):
    """A prior moved by ``offset`` in unconstrained space."""

    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, prior: Any, offset: Tensor, site: Site) -> None:
        self.prior, self.offset, self.site = prior, offset, site
        shape = offset.shape[: offset.dim() - site.free_event_dim]
        shape = torch.broadcast_shapes(prior.batch_shape, shape)
        super().__init__(shape, prior.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.prior.support

    def log_prob(self, value: Tensor) -> Tensor:
        transform, event_dim = self.site.transform, self.site.event_dim
        if transform is None:
            return self.prior.log_prob(value - self.offset)
        free = transform.inv(value)
        moved = transform(free - self.offset)
        return (
            self.prior.log_prob(moved)
            + log_jacobian(transform, free - self.offset, moved, event_dim)
            - log_jacobian(transform, free, value, event_dim)
        )
