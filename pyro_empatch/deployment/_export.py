"""``export``: the draws that ``predict`` would make, and their mixture, as one module."""

import copy
from collections.abc import Sequence
from itertools import groupby

import torch
from torch import nn

from .._data import GLOBAL_STATE, Seed, seed_from
from .._fits import Draws, Fit, Plan, Sample, Source, resolve
from .._model import LiftedModel, network_of, placement_of, runs_directly
from ._chain import Chain, is_chain
from ._passes import Passes
from ._served import Member, Served


def export(
    model: LiftedModel,
    guide: Source,
    *,
    num_samples: int | None = None,
    seed: Seed = 0,
    site: str | None = None,
) -> nn.Module:
    """A frozen copy of the fit, for ``torch.export``, ``torch.compile`` and ONNX.

    It takes what the network takes, and returns the ``mean``, ``uncertainty`` and ``disagreement``
    of ``predict`` with the same arguments, differentiably. It holds the shared weights once, and
    runs all draws in one pass unless the network's code rules that out.
    """
    fit = resolve(model, guide)
    if not all(runs_directly(member.model) for member in fit.members):
        raise TypeError(
            "export needs a model made by lift, with no hooks, forward or PyroSample of its own. "
            "Serve any other with predict."
        )
    with torch.inference_mode(False), torch.no_grad(), GLOBAL_STATE:
        samples = list(Draws(fit, num_samples, Plan(seed_from(seed))).stream((None,), {}))
        groups = groupby(samples, lambda sample: sample.member or 0)
        members = [_member(fit.members[i], list(own), site) for i, own in groups]
        like = members[0].likelihood.temperature
        weights = like.new_tensor([sample.weight for sample in samples])
        return Served(members, weights).requires_grad_(False).eval()


def _member(fit: Fit, samples: Sequence[Sample], site: str | None) -> Member:
    assert fit.lifted is not None
    model, heads = fit.lifted, list(fit.lifted.likelihood.heads())
    if site is not None and site not in heads:
        raise ValueError(f"There is no site {site!r} to export. The model has {heads}.")
    draws, place = [sample.predictor.values(sample) for sample in samples], placement_of(model)
    tables = {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}
    kind = Chain if is_chain(model.net, tables) else Passes
    likelihood = copy.deepcopy(model.likelihood).to(place.device, place.precise.dtype)
    return Member(
        kind(network_of(model), model.net, tables, len(draws)), likelihood, site or heads[0]
    )
