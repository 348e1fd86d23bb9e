"""``Trace_ELBO``'s loss per datum, for any model and guide."""

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from torch import Tensor

from .._data import Arguments, Data, count_rows
from .._foreign import loss_and_trace
from .._model import LiftedModel, Model, is_data, parameters_of, sample_nodes
from .._network import module_mode
from ._randomise import ANCHOR_KEY, Randomiser
from ._resampling import Resampling


def elbo_terms(
    model: Model,
    guide: Model,
    args: Arguments,
    num_rows: int,
    resampling: Resampling | None,
    rows: Data,
    rescale: bool = False,
) -> tuple[Tensor, Tensor]:
    """The loss, and apart from it the data term, which the ELBO's constant can drown."""
    if rescale:
        model = _Rescale(count_rows(args), num_rows)(model)
    if resampling is not None:
        model = Randomiser(resampling, rows, args)(model)
    loss, trace = loss_and_trace(Trace_ELBO(), model, guide, args)
    nodes = filter(is_data, sample_nodes(trace).values())
    return loss / num_rows, torch.as_tensor(
        -sum(n["log_prob_sum"].detach() for n in nodes) / num_rows
    )


def trace_once(model: Model, guide: Model, args: Arguments) -> tuple[poutine.Trace, list[Tensor]]:
    """The model's trace under the guide, and every parameter that the two have or use."""
    with (
        module_mode(model, training=False),
        poutine.block(),
        poutine.trace(param_only=True) as seen,
    ):
        guide_trace = poutine.trace(guide).get_trace(*args)
        trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(*args)
    # A lifted network's own copies of its sites are not trained.
    lifted = model.net.parameters() if isinstance(model, LiftedModel) else ()
    idle = set(lifted) - set(parameters_of(seen.trace))
    return trace, [each for each in parameters_of(seen.trace, model, guide) if each not in idle]


class _Rescale(Messenger):
    """Scale a minibatch up to the whole data, unless the model has done so."""

    def __init__(self, batch_rows: int, num_rows: int) -> None:
        self.batch_rows, self.factor = batch_rows, num_rows / batch_rows

    def _pyro_sample(self, msg: Message) -> None:
        scaled = isinstance(msg["scale"], Tensor) or msg["scale"] != 1
        if msg["is_observed"] and not scaled and ANCHOR_KEY not in msg["infer"]:
            sizes = [frame.size for frame in msg["cond_indep_stack"]]
            if self.batch_rows in (*sizes, *msg["value"].shape[:1]):
                msg["scale"] = self.factor
