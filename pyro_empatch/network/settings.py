"""What a lifted model's loss and predictions depend on besides its weights, as a ``state_dict``.

What cannot be stored, such as a user's prior or function, leaves a fingerprint.
"""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import nn

from .._core.foreign import Table
from .._core.frames import Columns
from .._core.processes import randomness_kept
from .._core.tensors import json_of, json_tensor
from .likelihood import OPTIONAL_BUFFERS, Likelihood
from .prior import Prior
from .runner import Runner

SETTINGS, CENTRE = "settings", "prior_centre."
_LARGEST_PROBE = 2**18


def state_of(runner: Runner, likelihood: Likelihood, prior: Prior, columns: Columns) -> Table:
    """The entries that torch knows nothing of."""
    heads = {
        site: {
            "ignore_index": head.ignore_index,
            "label_smoothing": head.label_smoothing,
            "takes_probabilities": head.takes_probabilities or None,
            "output_shape": head.output_shape,
            "fingerprint": _fingerprint(head, head.output_shape),
        }
        for site, head in likelihood.heads().items()
    }
    settings = {
        "heads": heads,
        "prior_scale": prior.scale,
        "prior_scales": prior.scales,
        "centred": sorted(prior.centred),
        "priors": prior.fingerprints(),
        "activations": _activations(runner.net),
        "columns": columns.known,
    }
    centres = {
        CENTRE + name: prior.starts[name] if name in prior.starts else weight.detach().clone()
        for name, weight in runner.own_weights().items()
        if name in prior.centred and (weight.requires_grad or name in prior.starts)
    }
    return {SETTINGS: json_tensor(settings)} | centres


def check_state(state: Table, net: nn.Module, likelihood: Likelihood, prior: Prior) -> None:
    """Raise if a fingerprint in ``state`` is not this model's."""
    saved, priors, heads = json_of(state[SETTINGS]), prior.fingerprints(), likelihood.heads()
    for name in sorted(saved["priors"].keys() | priors.keys()):
        if not _agree(saved["priors"].get(name, []), priors.get(name, [])):
            raise ValueError(
                f"the prior of {name!r} is not the one that was saved. Give lift the same prior=."
            )
    for site in saved["heads"].keys() & heads.keys():
        then = saved["heads"][site]
        now = _fingerprint(heads[site], then["output_shape"])
        if now and then["fingerprint"] and not _agree(then["fingerprint"], now):
            raise ValueError(
                f"the likelihood or loss of {site!r} is not the function that was saved. Give lift "
                "the same one."
            )
    for name, kind in _activations(net).items():
        if saved["activations"].get(name, kind) != kind:
            raise ValueError(
                f"the layer {name!r} was a {saved['activations'][name]}, and is a {kind} here. "
                "Build the network as it was built then."
            )


def adopt_state(state: Table, likelihood: Likelihood, prior: Prior, columns: Columns) -> None:
    """Take the settings and the prior's centres. Torch then loads any ``OPTIONAL_BUFFERS``."""
    saved = json_of(state[SETTINGS])
    for site, head in likelihood.heads().items():
        for name in OPTIONAL_BUFFERS:
            setattr(head, name, None)
        for name, value in saved["heads"].get(site, {}).items():
            if name != "fingerprint":
                setattr(head, name, value)
    prior.scale, prior.centred = saved["prior_scale"], set(saved["centred"])
    prior.scales = saved.get("prior_scales", {})
    starts = (key for key in state if key.startswith(CENTRE))
    prior.starts = {key.removeprefix(CENTRE): state[key].clone() for key in starts}
    columns.known = saved["columns"]


def _fingerprint(head: Likelihood, shape: Sequence[int] | None) -> list[float]:
    """None of a function that has a state of its own, or that cannot take a made-up output."""
    function = getattr(head, "function", None)
    stateful = isinstance(function, nn.Module) and function.state_dict()
    if function is None or stateful or shape is None or math.prod(shape) > _LARGEST_PROBE:
        return []
    output = torch.linspace(0.1, 0.9, 2 * math.prod(shape), device="cpu").view(2, *shape)
    quietly = warnings.catch_warnings(action="ignore")
    with suppress(Exception), torch.no_grad(), randomness_kept(None, 0), quietly:
        return head.fingerprint(output.to(head.temperature))
    return []


def _activations(net: nn.Module) -> dict[str, str]:
    kinds = {name: type(layer) for name, layer in net.named_modules()}
    return {name: k.__name__ for name, k in kinds.items() if k.__module__ == nn.ReLU.__module__}


def _agree(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, 1e-4, 1e-5, equal_nan=True)
