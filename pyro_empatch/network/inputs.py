"""How a user's inputs reach a network's ``forward``."""

import inspect
import weakref
from collections.abc import Mapping
from contextlib import suppress

import torch
from pyro import poutine
from torch import Tensor, nn
from torch.nn import functional

from .._core.foreign import Convolution, parameter_table, uncompiled
from .._core.processes import GLOBAL_STATE, randomness_kept
from .._core.tensors import (
    Data,
    Nest,
    Placement,
    as_tensors,
    first_rows_of,
    is_opaque,
    lengths_in,
    map_tensors,
)
from .layers import module_mode


def network_inputs(net: nn.Module, x: Data) -> Nest:
    """``x`` as tensors of its own shape and type, wherever the network can take those.

    Whole numbers become floats only for a network that fails on them. A vector or a lone image
    gets the one dimension that the network's first layer leaves open.
    """
    x = as_tensors(x)
    first = uncompiled(net)
    while isinstance(first, nn.Sequential) and len(first):
        first = first[0]
    is_dense = isinstance(first, nn.Linear | Convolution)
    if not isinstance(x, Tensor):
        if is_dense and isinstance(x, tuple | list):
            raise TypeError(
                f"The network takes one tensor, but was given {len(x)} items as its input. "
                "predict takes the inputs alone; fit and evaluate take (x, y)."
            )
        return x
    x = x if x.layout == torch.strided else x.to_dense()
    if x.dim() == 1 and isinstance(first, nn.Linear) and first.in_features == 1:
        x = x[:, None]
    elif x.dim() == 1:
        x = x[None] if _is_one_row(net, x) else x
    elif isinstance(first, Convolution) and x.dim() == len(first.kernel_size) + 1:
        x = x[None] if len(x) == first.in_channels else x
    if x.is_floating_point() or x.is_complex() or _takes_whole_numbers(net, x):
        return x
    return x.float() if x.itemsize <= 2 else x.double()


_taken: weakref.WeakKeyDictionary[nn.Module, dict[torch.dtype, bool]] = weakref.WeakKeyDictionary()
_takes_scalars: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def _is_one_row(net: nn.Module, vector: Tensor) -> bool:
    """Whether it is as long as the first layer is wide, in a network that needs just that length.

    A network whose rows are single numbers runs on a shorter and on a longer vector too.
    """
    layer = next((m for m in net.modules() if parameter_table(m).get("weight") is not None), net)
    if not 1 < len(vector) == getattr(layer, "in_features", getattr(layer, "num_features", None)):
        return False
    if net not in _takes_scalars:
        others = vector[1:], torch.cat([vector, vector[:1]])
        _takes_scalars[net] = all(_runs(net, x) or _runs(net, x, as_floats=True) for x in others)
    return not _takes_scalars[net]


def _takes_whole_numbers(net: nn.Module, x: Tensor) -> bool:
    """Whether the network runs on rows of this type; or if not on floats either, embeds them."""
    if x.dtype not in (taken := _taken.setdefault(net, {})):
        rows = first_rows_of(x, 2)
        if not ((runs := _runs(net, rows)) or _runs(net, rows, as_floats=True)):
            return any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in net.modules())
        taken[x.dtype] = runs
    return taken[x.dtype]


def _runs(net: nn.Module, x: Tensor, *, as_floats: bool = False) -> bool:
    """Whether a pass in evaluation mode succeeds. It leaves no trace."""
    like = next(net.parameters(), x)
    x = x.to(like.device, like.dtype if as_floats else x.dtype, copy=True)
    with (
        GLOBAL_STATE,
        randomness_kept(None),
        torch.no_grad(),
        module_mode(net, training=False),
        poutine.block(),
        suppress(Exception),
    ):
        uncompiled(net)(x)
        return True
    return False


def common_rows(x: Nest) -> int | None:
    """The first dimension that all inputs share. Graphs, sets and packed sequences have none."""
    if isinstance(x, Tensor):
        return x.shape[0]
    lengths = set() if is_opaque(x) else set(lengths_in(x))
    return lengths.pop() if len(lengths) == 1 else None


def call_arguments(net: nn.Module, x: Nest) -> tuple[tuple[Nest, ...], dict[str, Nest]]:
    """The arguments of ``net``. Tuples and mappings are unpacked if ``forward`` takes them so."""
    if isinstance(x, Mapping | tuple | list) and not isinstance(x, nn.utils.rnn.PackedSequence):
        args, kwargs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})
        try:
            inspect.signature(uncompiled(net).forward).bind(*args, **kwargs)
        except TypeError:
            return (x,), {}
        return args, kwargs
    return (x,), {}


def predicts_tokens(net: nn.Module) -> bool:
    """Whether the network is Hugging Face's, and has logits for each token, with classes last."""
    if not hasattr(net, "base_model_prefix"):
        return False
    head = getattr(net, "get_output_embeddings", lambda: None)()
    return head is not None or any("TokenClassification" in type(m).__name__ for m in net.modules())


def by_name(net: nn.Module, x: Nest) -> Nest:
    """A Hugging Face network's lone input as a mapping, to which more can be added."""
    name = getattr(net, "main_input_name", None)
    return {name: x} if name and isinstance(x, Tensor) else x


def language_pair(
    net: nn.Module, x: Data, y: Data, ignore: int, *, labels: bool
) -> tuple[Data, Data]:
    """Inputs from which each position's logits predict that position's target.

    A causal model's targets move one place to the left if they are its inputs, or if they came as
    ``labels`` and have not evidently been moved already.
    """
    if not isinstance(y, Tensor) or not getattr(net, "can_generate", bool)():
        return x, y
    named, config = by_name(net, x), getattr(net, "config", None)
    if not isinstance(named, Mapping):
        return x, y
    if config is not None and getattr(config, "is_encoder_decoder", False):
        if "decoder_input_ids" in named or "decoder_inputs_embeds" in named:
            return x, y
        if shift_right := getattr(net, "prepare_decoder_input_ids_from_labels", None):
            tokens = shift_right(y.where(y != ignore, -100))
        else:
            tokens = functional.pad(y[:, :-1], (1, 0), value=config.decoder_start_token_id)
        padding = getattr(config, "pad_token_id", None) or 0
        return {**named, "decoder_input_ids": tokens.where(tokens != ignore, padding)}, y
    if not _shifts_labels(net, named):
        return x, y
    ids = named.get("input_ids")
    if isinstance(ids, Tensor) and ids.shape == y.shape:
        same = ((y == ids) | (y == ignore)).all()
        moved = ((y[:, :-1] == ids[:, 1:]) | (y[:, :-1] == ignore)).all()
        labels = bool(same and (labels or not moved)) or (labels and not moved)
    return x, functional.pad(y[:, 1:], (0, 1), value=ignore) if labels else y


_shifting: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def _shifts_labels(net: nn.Module, inputs: Mapping[str, Data]) -> bool:
    """Whether the model's own loss scores each position against the next label, as causal ones do.

    Its class does not say so: some masked models can generate, and some decoders do not shift.
    """
    if net not in _shifting and "input_ids" in inputs:
        like = next(net.parameters())
        row = Placement(like.device, like.dtype)(map_tensors(lambda t: t[:1], as_tensors(inputs)))
        ids = row["input_ids"]
        labels = torch.arange(ids.numel(), device=ids.device).view_as(ids) % 2
        with GLOBAL_STATE, torch.no_grad(), module_mode(net, training=False), suppress(Exception):
            output = net(**row, labels=labels)
            terms = -output.logits[0].double().log_softmax(-1)
            kept, moved = (
                terms.gather(1, labels.T).mean(),
                terms[:-1].gather(1, labels.T[1:]).mean(),
            )
            _shifting[net] = not (output.loss - kept).abs() < (output.loss - moved).abs()
    return _shifting.setdefault(net, True) if "input_ids" in inputs else _shifting.get(net, True)
