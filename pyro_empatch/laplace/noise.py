"""The likelihood's own parameters, such as its noise, for a network trained without it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.batches import Batches
from .._core.tensors import Nest
from .._program.program import Conditional
from .._program.site import unflatten
from ..network.layers import module_mode
from ..network.likelihood import Likelihood
from ..network.likelihoods import Regression
from ..prediction.batches import require_targets
from ..prediction.temperature import minimise
from .linearisation import NetworkAtPoint
from .widening import centre_of

_FEWEST_ROWS, _MOST_ROWS = 128, 512
"""A quarter of the rows are read, within these limits."""
_REACH, _PRIOR_VARIANCE = 7.0, 4.0
"""Each parameter moves at most so far from its start, under a normal prior round that."""


def fit_noise(head: Likelihood, network: NetworkAtPoint, rows: Batches) -> None:
    """Set the trainable parameters of ``head`` to those that suit a few of the rows best."""
    parameters = {name: p for name, p in head.named_parameters() if p.requires_grad}
    if not parameters:
        return
    outputs: list[Nest] = []
    conditionals: list[Conditional] = []
    for batch in rows.some(min(max((rows.num_rows or 0) // 4, _FEWEST_ROWS), _MOST_ROWS)):
        x, y = network.placed(batch.args)
        outputs.append(network.with_jacobians(x, {}).output)
        conditionals += network.conditionals(outputs[-1], y).values()
    if isinstance(head, Regression) and hasattr(head, "log_scale"):
        errors = _root_mean_square_errors(head, conditionals)
        # A network may fit an output exactly, which would make its curvature infinite.
        head.start_noise(errors.clamp_min(1e-6 * float(errors.max()) or 1e-6))
    targets = [require_targets(conditional.targets) for conditional in conditionals]
    shapes = {name: parameter.shape for name, parameter in parameters.items()}

    def moved_by(moves: Tensor) -> dict[str, Tensor]:
        parts = unflatten(moves, shapes)
        return {name: p.detach() + parts[name].to(p) for name, p in parameters.items()}

    def loss(moves: Tensor) -> Tensor:
        values, total = moved_by(moves), moves.square().sum() / (2 * _PRIOR_VARIANCE)
        for output, y in zip(outputs, targets, strict=True):
            distribution = torch.func.functional_call(head, values, (output,))
            total = total - y.counted(y.log_prob(distribution)).sum().cpu()
        return total / sum(len(y.values) for y in targets)

    size = sum(parameter.numel() for parameter in parameters.values())
    with module_mode(head, training=False):
        best = minimise(loss, [0.0] * size, [(-_REACH, _REACH)] * size)
    for name, value in moved_by(best.nan_to_num()).items():
        parameters[name].detach().copy_(value)


def _root_mean_square_errors(head: Regression, conditionals: Sequence[Conditional]) -> Tensor:
    """One for each output."""
    squares = []
    for _, distribution, targets, _ in conditionals:
        y = require_targets(targets)
        square = y.counted((centre_of(distribution) - y.values).square())
        axis = head.output_axis(square.shape)
        squares.append(
            (square[..., None] if axis is None else square.movedim(axis, -1)).flatten(0, -2)
        )
    return torch.cat(squares).mean(0).sqrt()
