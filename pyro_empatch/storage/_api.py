"""``save`` and ``load``."""

from typing import Any

from torch import Tensor

from ..guide import GuideEnsemble
from ..network._calling import Model
from ..prediction._draws import members_of
from ._file import Location, read, write
from ._fit_state import capture, prefixed, prepare_restore, section


def save(path: Location, model: Model, guide: Any, *, patch_only: bool = False) -> None:
    """Write the model and guide to one safetensors file, with no pickle and no training data.

    :param patch_only: leave out the network's own parameters, and keep their fingerprint.
    """
    write(path, *pack(model, guide, patch_only=patch_only))


def load(path: Location, model: Model, guide: Any) -> None:
    """Fill a model and guide, built as the saved ones were, from a file or a checkpoint.

    It needs no data. The file's weights, σ, coupling and prior scale replace those given to the
    constructors. If the file does not fit, nothing is changed.
    """
    unpack(path, model, guide, *read(path))


def pack(
    model: Model, guide: Any, *, patch_only: bool = False
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    tensors: dict[str, Tensor] = {}
    fits = []
    for number, member in enumerate(members_of(model, guide)):
        own, settings = capture(*member, patch_only=patch_only)
        tensors |= prefixed(own, f"{number}/")
        fits.append(settings)
    weights = guide.weights.tolist() if isinstance(guide, GuideEnsemble) else None
    return tensors, {"fits": fits, "ensemble_weights": weights}


def unpack(
    path: Location, model: Model, guide: Any, tensors: dict[str, Tensor], header: dict[str, Any]
) -> None:
    members, weights = members_of(model, guide), header["ensemble_weights"]
    try:
        if len(members) != len(header["fits"]):
            raise ValueError(
                f"it holds {len(header['fits'])} fit(s), not {len(members)}. "
                "To load an ensemble, gather as many freshly built guides."
            )
        steps = [
            prepare_restore(*member, section(tensors, f"{number}/"), header["fits"][number])
            for number, member in enumerate(members)
        ]
    except ValueError as error:
        raise ValueError(f"{path} does not match: {error}") from None
    for restore in steps:
        restore()
    if weights is not None and isinstance(guide, GuideEnsemble):
        guide.weights.copy_(guide.weights.new_tensor(weights))
