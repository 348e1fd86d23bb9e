"""A guide's entries in Pyro's param store, from which a later guide is restored.

Its parameters are ``PREFIX.NAME``. The rest of its ``state_dict`` is ``PREFIX:state.KEY:TYPE``, as
floats that ask for gradients, since code that walks the store expects nothing else. A prefix counts
the guides that a process has built, so a fit is known by its latents instead.
"""

import gc
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .._core.foreign import store_param, stored_params
from .._core.tensors import json_of
from ..network.store import keep, loaded_entries
from ..posterior.reparameterisation import SHEAR, SHIFT, STRETCH
from ..posterior.whitening import PREFIX
from .components import Components, escape
from .inspection import IMPUTED
from .whitened import WhitenedComponents

KIND, _STATE = "EnsemblePatchGuide", ":state"
CALIBRATED = "calibrated"
"""The entry which says that the model held more than the store does."""
_LOCAL = (SHIFT, STRETCH, SHEAR)
_living: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
"""The guides that have put entries in the store, by their prefixes."""
_restored: set[str] = set()
"""The prefixes of those that were restored from it, and so stand for what was loaded."""


@dataclass(frozen=True)
class StoredGuide:
    """The ``parameters`` and the ``extras`` under one ``prefix``, and whether they were loaded."""

    prefix: str
    parameters: Mapping[str, Tensor]
    extras: Mapping[str, Tensor]
    is_loaded: bool

    @property
    def means(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.parameters.items() if name not in _LOCAL}

    @property
    def is_posterior(self) -> bool:
        return SHIFT in self.parameters

    @property
    def kind(self) -> str:
        return (WhitenedComponents if self.is_posterior else Components).kind

    @property
    def is_whole(self) -> bool:
        """Whether it has what its means need: a posterior's are nothing without their map."""
        return not self.is_posterior or f"{PREFIX}loc" in self.state_dict()

    def state_dict(self) -> dict[str, Tensor]:
        state = {escape(name): means.detach() for name, means in self.means.items()}
        for name, tensor in self.extras.items():
            key, _, dtype = name.rpartition(":")
            state[key] = tensor.detach().to(getattr(torch, dtype))
        return state

    def remove(self) -> None:
        for name in self.parameters:
            store_param(f"{self.prefix}.{name}", None)
        for name in self.extras:
            store_param(f"{self.prefix}{_STATE}.{name}", None)


def stored_guides() -> list[StoredGuide]:
    """Every guide of ours that has parameters in the store."""
    sections: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in list(stored_params().items()):
        if name.startswith(f"{KIND}_"):
            prefix, _, key = name.partition(".")
            sections[prefix][key] = tensor
    loaded = {name.partition(".")[0] for name in loaded_entries(f"{KIND}_")}
    return [
        StoredGuide(prefix, parameters, sections.get(prefix + _STATE, {}), prefix in loaded)
        for prefix, parameters in sections.items()
        if not prefix.endswith(_STATE)
    ]


def has_loaded_guides() -> bool:
    return bool(loaded_entries(f"{KIND}_"))


def stored_columns() -> list[list[str]]:
    """The frames' columns that the only loaded guide was fitted with, if there is just one."""
    states = [stored.state_dict() for stored in stored_guides() if stored.is_loaded]
    return json_of(states[0]["data"])[0] if len(states) == 1 and "data" in states[0] else []


def note_living(guide: nn.Module, prefix: str) -> None:
    _living[prefix] = guide


def fit_to_restore(
    latents: Collection[str], prefix: str, *, reading: str | None
) -> StoredGuide | None:
    """The stored fit of these ``latents`` that the untrained guide of ``prefix`` is to take.

    That is one that was loaded. ``reading`` is the kind of a guide that is not about to train,
    which also takes a fit that an earlier one of its kind has left behind, as ``AutoNormal`` would.
    """
    guides = [stored for stored in stored_guides() if stored.means.keys() & set(latents)]
    alike = [s for s in guides if all(k.endswith(IMPUTED) for k in s.means.keys() ^ set(latents))]
    fits = [stored for stored in alike if stored.is_loaded]
    if not fits and reading is not None:
        if any(stored.is_loaded for stored in guides):
            raise refusal("its guide has other latents than this model")
        fits = _left_behind([s for s in alike if s.prefix != prefix and s.kind == reading])
    if len(fits) > 1:
        raise refusal(f"it holds {len(fits)} guides of these latents, and this may be any of them")
    return fits[0] if fits else None


def _left_behind(guides: list[StoredGuide]) -> list[StoredGuide]:
    """The last guide that was restored, or else the posteriors whose own guides are gone."""
    if restored := [stored for stored in guides if stored.prefix in _restored]:
        return restored[-1:]
    fitted = [stored for stored in guides if stored.is_posterior and stored.is_whole]
    if fitted:
        gc.collect()  # The result must not depend on when the collector last ran.
    return [stored for stored in fitted if stored.prefix not in _living]


def restore(guide: nn.Module, prefix: str, stored: StoredGuide, kept: Mapping[str, Tensor]) -> None:
    """Give the guide of ``prefix`` that fit, beside the ``kept`` entries of its ``state_dict``.

    It then has to put its own entries in the store.
    """
    if not stored.is_whole:
        raise refusal("it lacks the posterior's coordinates")
    try:
        guide.load_state_dict({**kept, **stored.state_dict()}, strict=False)
    except RuntimeError as error:
        raise refusal("its tensors have other shapes than this guide's") from error
    for name in stored.parameters.keys() - stored.means.keys():
        guide.get_parameter(name).detach().copy_(stored.parameters[name].detach())
    if stored.is_loaded or stored.prefix not in _living:
        stored.remove()
    _restored.add(prefix)


def publish(owner: nn.Module | None, prefix: str, extras: Mapping[str, Tensor]) -> None:
    """Put the ``extras`` beside a guide's parameters. Floats share their memory with the guide's.

    They die with their ``owner``, or when a later guide of the same latents finds theirs gone.
    """
    guides = {stored.prefix: stored for stored in stored_guides()}
    if (own := guides.get(prefix)) is None:
        return
    for other in guides.values():
        is_superseded = not other.is_loaded and other.prefix not in _living
        if is_superseded and other.means.keys() == own.means.keys():
            other.remove()
    StoredGuide(prefix, {}, own.extras, False).remove()
    for key, tensor in extras.items():
        entry = tensor.detach() if tensor.is_floating_point() else tensor.to("cpu", torch.float64)
        keep(owner, _name(prefix, key, tensor), entry.requires_grad_())


def refresh(prefix: str, extras: Mapping[str, Tensor]) -> bool:
    """Bring published ``extras`` up to date. False if they have to be published anew."""
    for key, tensor in extras.items():
        if (entry := stored_params().get(_name(prefix, key, tensor))) is None:
            return False
        if not tensor.is_floating_point() and entry.shape == tensor.shape:
            entry.detach().copy_(tensor)
        elif entry.data_ptr() != tensor.data_ptr():
            return False
    return True


def _name(prefix: str, key: str, tensor: Tensor) -> str:
    return f"{prefix}{_STATE}.{key}:{str(tensor.dtype).removeprefix('torch.')}"


def refusal(cause: str) -> RuntimeError:
    return RuntimeError(
        f"Pyro's param store cannot restore this fit: {cause}. Keep it with pyro_empatch.save, and "
        "open it with pyro_empatch.load. To start afresh, call pyro.clear_param_store()."
    )
