"""``lift``: make a Pyro model from a network."""

import math
from collections.abc import Callable, Mapping

import torch
from pyro.infer.autoguide import init_to_median
from pyro.poutine.runtime import Message
from torch import Tensor, nn

from .._core.tensors import Data, is_count
from .describing import Described, LabelOptions, make_likelihood
from .inputs import predicts_tokens
from .layers import has_own_sites
from .lifted import WEIGHT_KEY, LiftedModel
from .output_layer import Output, find_output_layers
from .prior import Centre, Priors, make_prior
from .selection import Sites, as_selectors, list_weights, select_sites


def lift(
    net: nn.Module,
    likelihood: Described,
    *,
    num_data: int,
    sites: Sites = "patch",
    prior_scale: float = 1.0,
    prior_centre: Centre = "auto",
    prior: Priors = None,
    output: Output | None = None,
    class_dim: int | None = None,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    class_weight: Data = None,
    pos_weight: Data = None,
) -> LiftedModel:
    """Make a Pyro model, called as ``model(x, y=None)``, from a network.

    The selected parameters become sample sites with a normal prior of ``prior_scale``. The others
    train in place as point estimates under the same prior, unless they are frozen.

    :param likelihood: ``"categorical"``, ``"bernoulli"``, ``"normal"``, ``"heteroscedastic"``,
        ``"student_t"``, ``"poisson"``, ``"negative_binomial"``, a ``Likelihood``, a function or
        module from the network's output to a distribution, or a loss of the output and the
        targets. For several heads, map the output's keys to these, or to pairs with a weight.
    :param num_data: the number of training rows, to which every minibatch is scaled.
    :param sites: ``"patch"``, ``"norm"``, ``"output"``, ``"all"``, a parameter's or module's name,
        a glob, a module type, a predicate ``(name[, parameter[, module]])``, or a list of these.
    :param prior_centre: ``"zero"``, or ``"start"`` for the weights that the network has now. By
        default a trained network and any embedding table are centred on their start.
    :param prior: a distribution for every weight, or a mapping from what ``sites`` takes to
        distributions, in which later entries win. It replaces the normal prior there.
    :param output: the output layer or layers, by name or as modules, where that is ambiguous.
    :param class_dim: the dimension of the network's output that holds the classes: 1 by default,
        and the last for Hugging Face's models of tokens.
    :param ignore_index: the label that is left out of the loss and of every score.
    :param label_smoothing: with ``class_weight`` and ``pos_weight``, as in torch's losses.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"lift needs a torch.nn.Module, not a {type(net).__name__}.")
    if not is_count(num_data):
        raise ValueError(f"num_data must be the number of training rows, not {num_data!r}.")
    if not 0 < prior_scale < math.inf:
        raise ValueError(f"prior_scale must be positive and finite, not {prior_scale!r}.")
    if any(nn.parameter.is_lazy(p) for p in net.parameters()):
        raise ValueError("The network has lazy layers. Call it on a batch once, then lift it.")
    selectors = as_selectors(sites)
    try:
        layers = find_output_layers(net, output, isinstance(likelihood, Mapping))
    except ValueError:
        if output is not None or "patch" in selectors or "output" in selectors:
            raise
        layers = []
    weights = list_weights(net, layers)
    nothing_left = has_own_sites(net) and selectors in (["patch"], ["all"])
    try:
        names = select_sites(selectors, weights)
    except ValueError:
        if not nothing_left:
            raise
        names = []
    if complex_sites := [name for name in names if weights[name].value.is_complex()]:
        if not all(selector in ("patch", "norm", "output", "all") for selector in selectors):
            raise ValueError(
                f"{complex_sites[0]!r} is complex, so it can only be a point estimate."
            )
        names = [name for name in names if name not in complex_sites]
    class_dim = (-1 if predicts_tokens(net) else 1) if class_dim is None else class_dim
    options = LabelOptions(class_dim, ignore_index, label_smoothing, class_weight, pos_weight)
    head = make_likelihood(likelihood, net, layers, options)
    scale, usual = float(prior_scale), selectors == ["patch"]
    weight_prior = make_prior(net, weights, names, scale, prior_centre, prior)
    return LiftedModel(
        net, head, weights, names, layers, int(num_data), scale, prior=weight_prior, is_usual=usual
    )


def init_to_network(site: Message | None = None) -> Tensor | Callable[[Message], object]:
    """An ``init_loc_fn`` that starts any autoguide from a lifted network's own weights.

    ``AutoNormal`` otherwise starts every weight at zero, which is no fair baseline.
    """
    if site is None:
        return init_to_network
    weight = site["infer"].get(WEIGHT_KEY)
    if weight is None:
        return init_to_median(site)
    precise = torch.promote_types(weight.value.dtype, torch.float32)
    return weight.value.detach().to(precise, copy=True, memory_format=torch.contiguous_format)
