"""What a guide remembers of the rows that it was fitted to."""

import warnings
from dataclasses import dataclass, field

from pyro.poutine import Trace
from torch import Tensor, nn

from .._data import Arguments, Data, digest, tensors_in
from .._model import is_enumerated, sample_nodes

_KEY = "_empatch_rows"


@dataclass
class Provenance:
    """``local`` latents have a value for each of ``count`` rows. Each text is a digest."""

    targets: str | None = None
    first_argument: str | None = None
    count: int = 0
    local: list[str] = field(default_factory=list)

    def note_local_latents(self, trace: Trace, args: Arguments) -> None:
        first, nodes = _first(args), sample_nodes(trace)
        self.count = 0 if first is None else len(first)
        frames = (
            f for node in nodes.values() if node["is_observed"] for f in node["cond_indep_stack"]
        )
        plates = {f.name for f in frames if f.size == self.count and f.full_size in (None, f.size)}
        self.local = [
            name
            for name, node in nodes.items()
            if not (node["is_observed"] or is_enumerated(node))
            and any(frame.name in plates for frame in node["cond_indep_stack"])
        ]
        self.first_argument = digest(first) if self.local else None

    def check_rows(self, args: Arguments) -> None:
        """A training row's own latent says nothing about a new row in its place."""
        first = _first(args)
        if not self.local or first is None or digest(first) == self.first_argument:
            return
        message = (
            f"The latent {self.local[0]!r} has a value for each row of the training data, and "
            "these are other rows. To predict them, pass samples of the other latents alone, as a "
            "mapping."
        )
        if len(first) != self.count:
            raise ValueError(message)
        warnings.warn(f"{message} Each now gets a training row's value.", stacklevel=5)


def _first(args: Data) -> Tensor | None:
    return next((tensor for tensor in tensors_in(args) if tensor.dim()), None)


def provenance_of(guide: object) -> Provenance:
    return vars(guide).get(_KEY, Provenance()) if isinstance(guide, nn.Module) else Provenance()


def remember(guide: object, provenance: Provenance) -> None:
    if isinstance(guide, nn.Module):
        vars(guide)[_KEY] = provenance
