"""The reduced objective, with the draw and its prior kept out of autograd.

Indexing each site's components and squaring them takes several operations a site each way, which
is half of a small network's step. The gradient is the same without them.
"""

import torch
from torch import Tensor

from .._data import Arguments
from .._foreign import add_each, has_gradient_hooks, zero_each
from .._guide import EnsemblePatchGuide, state_of
from .._model import LiftedModel, prior_of
from .._network import Runner
from ._direct import is_noisy, must_be_called, nll_of
from ._objectives import DirectObjective


class LeafObjective(DirectObjective):
    """Each component is a leaf whose value and gradient are rows of the guide's own.

    It is a plain ``DirectObjective`` wherever a draw is more than that, as a callback may make it.
    """

    def __init__(
        self, model: LiftedModel, guide: EnsemblePatchGuide, first: Arguments, shuffled: bool
    ) -> None:
        super().__init__(model, guide, first, None, shuffled)
        self._components = state_of(guide).components
        self._leaves: dict[str, list[Tensor]] = {}
        self._drawn: dict[str, Tensor] = {}
        self.refresh()

    def refresh(self) -> None:
        super().refresh()
        self._applies = _draws_whole_components(*self._pair, self._runner)
        self._leaves, self._drawn = {}, {}

    def _grow_leaves(self) -> None:
        """At an epoch's first step, when any checkpoint has been loaded."""
        model, means = self._pair[0], self._components.learned()
        self._grads = {table: torch.zeros_like(table) for table in means.values()}
        for name, table in means.items():
            self._leaves[name] = [own.detach().requires_grad_() for own in table.detach()]
            for leaf, grad in zip(self._leaves[name], self._grads[table], strict=True):
                leaf.grad = grad
        centred = (name for name in means if name in self._prior.centred)
        self._centres = {name: self._prior.centre_of(name, self._runner) for name in centred}
        self._precision = 1 / (model.prior_scale**2 * model.num_data)

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self._applies:
            return super().forward(args, rows)
        if not self._leaves:
            self._grow_leaves()
        if next(iter(self._grads)).grad is None:  # Otherwise several batches make one step.
            zero_each(list(self._grads.values()))
            for table, grad in self._grads.items():
                table.grad = grad
        draw = self._components.draw_among(self._leaves, self._components.pick())
        self._drawn.update(draw.values)
        nll = nll_of(self._pair[0], self._runner, draw, None, args[0], args[1], rows)
        return nll, nll

    def after_backward(self, share: float) -> None:
        if self._applies:
            grads = {name: own.grad for name, own in self._drawn.items() if own.grad is not None}
            with torch.no_grad():
                add_each(list(grads.values()), list(self._drawn.values()), share * self._precision)
                if self._centres:
                    own = [grads[name] for name in self._centres]
                    add_each(own, list(self._centres.values()), -share * self._precision)

    @torch.no_grad()
    def left_out(self) -> float:
        """For the components that were drawn last."""
        weights = self._normal | self._drawn
        return float(self._prior.penalty(weights, self._runner, self._pair[0].num_data))


def _draws_whole_components(model: LiftedModel, guide: EnsemblePatchGuide, runner: Runner) -> bool:
    """Whether each site takes one of its learned means as it is, under a normal prior."""
    components = state_of(guide).components
    tables = components.learned().values()
    return (
        components.coupling in ("joint", "layer")
        and not (components.pin_zero or is_noisy(components, runner.placement))
        and not (prior_of(model).own or must_be_called(model, guide))
        and all(t.is_cpu and t.requires_grad and not has_gradient_hooks(t) for t in tables)
    )
