"""What a guide remembers of its fit: its data, its parameters in the store, and its network."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from pyro.poutine import Trace
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.foreign import constraint_table, store_param, stored_params
from .._core.frames import Columns
from .._core.tensors import Json, digest, tensors_in
from ..network.fingerprint import GUIDE, NETWORK, Fingerprint, fitted_tensors, site_copies
from ..network.lifted import LiftedModel
from ..network.ownership import Ownership, owner_of, take_over
from .arguments import Model
from .calling import lifted_in
from .tempering import SiteTemperature
from .traces import is_enumerated, sample_nodes


class StoredParams:
    """A fit's values of a hand-written model's ``pyro.param``s.

    ``values`` are the store's own tensors, until another fit takes those over.
    """

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self._constraints: dict[str, object] = {}

    def take(self, names: Iterable[str]) -> None:
        """Leave every other fit a copy, and put this one's values in the store."""
        store = stored_params()
        for name in names:
            if name not in store:
                continue
            for other in _holders:
                if other is not self and other.values.get(name) is store[name]:
                    other.values[name] = store[name].detach().clone()
            if name in self.values and self.values[name].shape == store[name].shape:
                store[name].detach().copy_(self.values[name].detach())
            self.values[name], self._constraints[name] = store[name], constraint_table()[name]
        _holders.add(self)

    def adopt(self, values: Mapping[str, Tensor]) -> None:
        self.values.update(values)
        self.take(values)

    @contextmanager
    def in_store(self) -> Iterator[None]:
        """Put this fit's values in the store for the block. Use it inside ``undisturbed``."""
        store, kept = stored_params(), {}
        for name, stored in self.values.items():
            if name not in store and name in self._constraints:
                store_param(name, stored)
                constraint_table()[name] = self._constraints[name]
            elif name in store and store[name] is not stored and store[name].shape == stored.shape:
                kept[name] = store[name].detach().clone()
                store[name].detach().copy_(stored.detach())
        try:
            yield
        finally:
            for name, value in kept.items():
                store[name].detach().copy_(value)


_holders: weakref.WeakSet[StoredParams] = weakref.WeakSet()


@dataclass
class Provenance:
    """Which latents belong to the rows that a guide was fitted to.

    ``local`` latents have a value for each of ``count`` rows. ``first_argument`` is their digest.
    ``summed`` are the enumerated latents that all rows share.
    """

    first_argument: str | None = None
    count: int = 0
    local: list[str] = field(default_factory=list)
    summed: list[str] = field(default_factory=list)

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
        self.summed = [
            k for k, n in nodes.items() if is_enumerated(n) and not n["cond_indep_stack"]
        ]
        self.first_argument = digest(first) if self.local else None

    def are_other(self, args: Arguments) -> bool:
        """Whether there are ``local`` latents, and these are not the rows that they belong to."""
        first = _first(args)
        return bool(self.local) and first is not None and digest(first) != self.first_argument


def _first(args: Arguments) -> Tensor | None:
    return next((tensor for tensor in tensors_in(args) if tensor.dim()), None)


@dataclass
class FitRecord:
    """What a guide remembers: its frames' ``columns``, its ``rows``, and its ``params``.

    A hand-written model's temperatures are in ``heads``. For a lifted model it also knows what the
    guide and the network were like when they were last fitted or loaded together.
    """

    columns: Columns = field(default_factory=Columns)
    rows: Provenance = field(default_factory=Provenance)
    params: StoredParams = field(default_factory=StoredParams)
    ownership: Ownership = field(default_factory=Ownership)
    heads: dict[str, SiteTemperature] = field(default_factory=dict)
    was_fitted: bool = False
    _fitted: Fingerprint | None = None

    def temperatures(self) -> dict[str, tuple[str | None, float]]:
        """The ``heads``, as JSON can hold them."""
        return {site: (h.tempers, float(h.temperature.mean())) for site, h in self.heads.items()}

    def take_temperatures(self, saved: Json) -> None:
        self.heads = {site: SiteTemperature(*head) for site, head in saved.items()}

    def model_of(self, model: Model, guide: object) -> Model:
        """``model``, or the guide's copy of it if another guide has trained its network since."""
        kept, original = self.ownership.kept, lifted_in(getattr(guide, "model", None) or model)
        if kept is None or original is None or getattr(model, "net", None) is not original.net:
            return model
        if owner_of(original) is None and _are_alike(kept, original):
            self.take_network(model)  # Something took gradients, as NUTS does, but no steps.
            return model
        return kept

    def take_network(self, model: Model) -> None:
        """Make a lifted network this guide's, before it is trained or loaded."""
        if (lifted := lifted_in(model)) is not None:
            take_over(lifted, self.ownership)

    def mark_fitted(self, model: Model, guide: object, fitted: bool = True) -> None:
        self.was_fitted = True
        if (lifted := lifted_in(model)) is not None and isinstance(guide, nn.Module):
            self._fitted = _fingerprint(lifted, guide) if fitted else None

    def warn_if_refitted(self, model: Model, guide: nn.Module) -> None:
        """Warn if the network's weights are not those that the guide was fitted with."""
        if (lifted := lifted_in(model)) is None or lifted is self.ownership.kept:
            return
        original = lifted_in(getattr(guide, "model", None) or model) or lifted
        is_foreign = original.net is not lifted.net
        if self._fitted is None and not is_foreign:
            return
        fitted = self._fitted or _fingerprint(original, guide)
        changed = fitted.changed(fitted_tensors(lifted.bind(), dict(guide.named_parameters())))
        if is_foreign and any(name.startswith(NETWORK) for name in changed):
            problem = (
                "This guide was built for another model, whose network has different weights. "
                "Pass guide.model."
            )
        elif changed and not any(name.startswith(GUIDE) for name in changed):
            problem = (
                "The network's point estimates or running statistics have changed since this "
                "guide was fitted, so the two may no longer belong together. Change a copy of the "
                "network, or fit again."
            )
        else:
            return
        warnings.warn(problem, stacklevel=2)


def _fingerprint(model: LiftedModel, guide: nn.Module) -> Fingerprint:
    runner = model.bind()
    return Fingerprint.of(
        fitted_tensors(runner, dict(guide.named_parameters())), site_copies(runner)
    )


def _are_alike(first: nn.Module, second: nn.Module) -> bool:
    then, now = (dict([*m.named_parameters(), *m.named_buffers()]) for m in (first, second))
    return then.keys() == now.keys() and not Fingerprint.of(then).changed(now)


def record_of(guide: object) -> FitRecord:
    """The guide's record. It is an attribute, even of Pyro's guides, so that copies have it too."""
    if not isinstance(guide, nn.Module):
        return getattr(guide, "fit_record", None) or FitRecord()
    if not isinstance(record := getattr(guide, "fit_record", None), FitRecord):
        guide.fit_record = record = FitRecord()  # type: ignore[assignment]
    return record
