"""Latents for groups and rows that a fit never saw."""

from collections.abc import Collection, Mapping

from pyro.poutine import Trace
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._core.foreign import is_deterministic
from .traces import data_nodes


class NewGroups(Messenger):
    """Draws from the prior whatever the fitted ``values`` do not cover.

    That is the ``fresh`` latents, which belong to other rows, and the groups at the end of a plate
    that has grown. A plate that has shrunk keeps its first groups.
    """

    def __init__(self, values: Mapping[str, Tensor], fresh: Collection[str]) -> None:
        self.values, self.fresh = values, fresh
        self.resized: dict[str, str] = {}
        self.plated: list[str] = []

    def _pyro_sample(self, msg: Message) -> None:
        name, fn, value = msg["name"], msg["fn"], msg["value"]
        if name not in self.values or value is None or is_deterministic(msg):
            return
        if name in self.fresh:
            msg["value"] = fn.sample()
            return
        shape = fn.batch_shape + fn.event_shape
        if shape:
            self.plated.append(name)
        frames = [frame for frame in msg["cond_indep_stack"] if frame.vectorized]
        for frame in frames:
            dim = frame.dim - fn.event_dim
            if value.dim() == len(shape) and value.shape[dim] != frame.size:
                self.resized[name] = frame.name
        if name in self.resized and value.shape[len(fn.batch_shape) :] == fn.event_shape:
            known = tuple(slice(min(sizes)) for sizes in zip(value.shape, shape, strict=True))
            msg["value"] = fn.sample().to(value, copy=True)
            msg["value"][known] = value[known]

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        super().__exit__(kind, *rest)
        if kind is IndexError and self.plated:
            raise ValueError(
                f"The data name a group that the model does not have ({rest[0]}). To predict a new "
                f"group from its prior, let the data decide the size of the plate of "
                f"{self.plated[-1]!r}."
            )

    def check(self, trace: Trace) -> None:
        """Raise if a resized plate holds the data too, since then its entries are other rows."""
        nodes = data_nodes(trace, self.values).values() if self.resized else ()
        plates = {frame.name for node in nodes for frame in node["cond_indep_stack"]}
        if by_row := [name for name, plate in self.resized.items() if plate in plates]:
            raise ValueError(
                f"The latent {by_row[0]!r} has a value for each row of other data. Leave it out of "
                "the samples, which have the draws first and any chains joined."
            )


def without_whole_plates(trace: Trace) -> Trace:
    """A guide's trace without the plates that hold all their rows, which the model may resize."""
    trace = trace.copy()
    for name, node in list(trace.nodes.items()):
        if site_is_subsample(node) and len(node["value"]) == node["fn"].size:
            trace.remove_node(name)
    return trace
