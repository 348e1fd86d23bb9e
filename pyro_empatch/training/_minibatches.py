"""Scale a hand-written model's minibatch up to the whole data, wherever it has not done so."""

import math
import warnings

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message

from .._data import Arguments, count_rows, map_tensors
from .._foreign import is_deterministic
from .._model import FillMasked, Model, is_enumerated, sample_nodes
from .._network import module_mode


class Rescale(Messenger):
    def __init__(self, sites: set[str], factor: float) -> None:
        self.sites, self.factor = sites, factor

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.sites:
            msg["scale"] = msg["scale"] * self.factor


@torch.no_grad()
def sites_to_scale(model: Model, trace: poutine.Trace, args: Arguments, num_rows: int) -> set[str]:
    """The sites whose weight doubles when the batch is given twice, and so is only the batch's."""
    nodes, rows = sample_nodes(trace), count_rows(args)
    latents = {name: node["value"] for name, node in nodes.items() if not node["is_observed"]}
    overall = min((_mean_scale(nodes[name]) for name in latents), default=1.0)
    twice, sites = _with_batch_twice(model, latents, args), set()
    for name, node in nodes.items():
        frames = node["cond_indep_stack"]
        subsampled = any(f.size == rows and f.full_size not in (None, rows) for f in frames)
        if not (node["is_observed"] or is_enumerated(node)) or is_deterministic(node) or subsampled:
            continue
        once = _total(node)
        if node["is_observed"] and name in twice and abs(once) > 1e-6:
            grows = abs(twice[name] / once - 1) > 0.5
        else:
            grows = rows in (*(frame.size for frame in frames), *node["value"].shape[:1])
        own = _mean_scale(node) / overall
        if not grows or (own > 1 and math.isclose(own, num_rows / rows, rel_tol=0.1)):
            continue
        if own <= 1 or isinstance(node["scale"], torch.Tensor):
            sites.add(name)
        else:
            warnings.warn(
                f"The model gives {name!r} a scale of {own:g}, which fit takes to stand for the "
                f"whole data, but a batch is {rows} of {num_rows} rows. If it is meant as a "
                "weight, also write the plate as pyro.plate(name, N, subsample_size=len(batch)).",
                stacklevel=2,
            )
    return sites


def _with_batch_twice(
    model: Model, latents: dict[str, torch.Tensor], args: Arguments
) -> dict[str, float]:
    doubled = map_tensors(lambda t: torch.cat([t, t]) if t.dim() else t, args)
    try:
        with poutine.block(), module_mode(model, training=False), FillMasked():
            trace = poutine.trace(poutine.condition(model, latents)).get_trace(*doubled)
        return {name: _total(node) for name, node in sample_nodes(trace).items()}
    except (ValueError, RuntimeError, IndexError, AssertionError):  # It has latents for each row.
        return {}


def _total(node: Message) -> float:
    terms = node["fn"].log_prob(node["value"]) * node["scale"]
    return float((terms if node["mask"] is None else terms * node["mask"]).sum())


def _mean_scale(node: Message) -> float:
    return float(torch.as_tensor(node["scale"]).float().mean())
