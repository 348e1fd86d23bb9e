"""The bootstrap and anchors as a Pyro effect, for any model and for stock ``SVI``."""

import warnings

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._data import Data, lengths_in
from .._family import Draw
from .._fits import resolve
from .._guide import EnsemblePatchGuide
from .._model import DRAW_KEY, POINT_PRIOR, ROWS_KEY, Model, is_data
from .._predictive import unwrap
from ._resampling import Resampling, resampling_for

ANCHOR_KEY = "empatch_anchor"
"""Marks a factor that belongs to the prior."""
_AGGREGATED = (dist.Binomial, dist.BetaBinomial, dist.Multinomial, dist.DirichletMultinomial)


def randomise(
    model: Model, guide: EnsemblePatchGuide, *, bootstrap: bool = False, anchor: bool = False
) -> Model:
    """The model to give ``SVI`` in place of ``model``, for ``fit``'s options of the same names.

    With minibatches, tell it their row numbers: ``svi.step(x[rows], y[rows], rows=rows)``. That
    is not needed for the whole data in a fixed order, or if a plate does the subsampling.
    Predict with the original model.
    """
    resampling = resampling_for(resolve(model, guide), bootstrap, anchor)
    if resampling is None:
        raise ValueError("Pass bootstrap=True, anchor=True or both.")
    resampling.commit()

    def randomised(*args: Data, rows: Data = None, **kwargs: Data) -> object:
        with Randomiser(resampling, rows, (args, kwargs)):
            return model(*args, **kwargs)

    return randomised


class Randomiser(Messenger):
    """One run of a model. It learns the guide's draw from the latents, as they are replayed."""

    def __init__(self, resampling: Resampling, rows: Data, arguments: Data) -> None:
        self.resampling, self.rows = resampling, None if rows is None else torch.as_tensor(rows)
        self.lengths = lengths_in(arguments)
        self.draw: Draw | None = None
        self.priors: dict[str, dist.TorchDistribution] = {}
        self.subsamples: dict[str, Tensor] = {}
        self.explicit: set[str] = set()

    def _pyro_sample(self, msg: Message) -> None:
        self.priors[msg["name"]] = msg["fn"]  # Before any plate of particles expands it.
        if site_is_subsample(msg) and msg["value"] is not None:
            self.explicit.add(msg["name"])
        elif self.draw is not None and self.resampling.bootstrap and self._holds_rows(msg):
            own = (
                each for each in msg["infer"].get(ROWS_KEY, {}).values() if each.draw is self.draw
            )
            weights = self.resampling.weights(self.draw, next(own, None), self._rows_of(msg))
            msg["scale"] = msg["scale"] * weights

    def _pyro_post_sample(self, msg: Message) -> None:
        name, draw = msg["name"], msg["infer"].get(DRAW_KEY)
        if site_is_subsample(msg):
            self.subsamples[name] = msg["value"]
        elif draw is not None and draw.slots is self.resampling.components.slots:
            self.draw = draw
            if self.resampling.anchor and name in draw.slots:
                self._anchor(draw, name, msg["value"])

    def _holds_rows(self, msg: Message) -> bool:
        """Whether a site is to be reweighted. It warns where rows are not the unit of the data."""
        name, fn, problem = msg["name"], unwrap(msg["fn"]), None
        by_row = any(
            f.size in self.lengths or f.full_size in self.lengths for f in msg["cond_indep_stack"]
        )
        factor = (
            isinstance(fn, dist.Unit) and ANCHOR_KEY not in msg["infer"] and name != POINT_PRIOR
        )
        if factor and not by_row:
            problem = f"the factor {name!r} is in no plate over the rows, and is not reweighted"
        elif (
            is_data(msg)
            and isinstance(fn, _AGGREGATED)
            and torch.as_tensor(fn.total_count).max() > 1
        ):
            problem = f"each row of {name!r} is an aggregated count of many trials"
        if problem is not None:
            warnings.warn(
                "bootstrap=True estimates how the fit would vary over resampled rows, but "
                f"{problem}. Its spread is then not the posterior's: "
                "use EnsemblePatchGuide.posterior.",
                stacklevel=2,
            )
        return is_data(msg) or (factor and by_row)

    def _anchor(self, draw: Draw, name: str, value: Tensor) -> None:
        """Replace the site's prior by one that is moved in unconstrained space."""
        site, prior = self.resampling.components.sites[name], self.priors[name]
        free = draw.values[name]
        moved = free - self.resampling.offset(draw, name, prior)
        anchored = site.constrain(moved)
        change = prior.log_prob(anchored) + site.log_jacobian(moved, anchored)
        factor = dist.Unit(change - prior.log_prob(value) - site.log_jacobian(free, value))
        pyro.sample(
            f"{name}_anchor",
            factor,
            obs=factor.sample(),
            infer={"is_auxiliary": True, ANCHOR_KEY: True},
        )

    def _rows_of(self, msg: Message) -> Tensor:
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

    def _picks_rows(self, frame: CondIndepStackFrame) -> bool:
        """Whether the plate's indices are the rows, and not just a way to scale a batch."""
        subsampled = frame.full_size not in (None, frame.size)
        return subsampled and (frame.name in self.explicit or frame.size not in self.lengths)
