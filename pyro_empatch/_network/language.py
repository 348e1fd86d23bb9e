"""What Hugging Face's language models do with ``labels`` inside their own loss."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._data import Data


def predicts_tokens(net: nn.Module) -> bool:
    """Whether the network is Hugging Face's, and has logits for each token, with classes last."""
    if not hasattr(net, "base_model_prefix"):
        return False
    head = getattr(net, "get_output_embeddings", lambda: None)()
    return head is not None or "TokenClassification" in type(net).__name__


def by_name(net: nn.Module, x: Data) -> Data:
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
    if getattr(config, "is_encoder_decoder", False):
        if "decoder_input_ids" in named or "decoder_inputs_embeds" in named:
            return x, y
        start = torch.full_like(y[:, :1], config.decoder_start_token_id)  # type: ignore[union-attr]
        own = getattr(net, "prepare_decoder_input_ids_from_labels", None)
        tokens = own(y.where(y != ignore, -100)) if own else torch.cat([start, y[:, :-1]], 1)
        padding = getattr(config, "pad_token_id", None) or 0
        return {**named, "decoder_input_ids": tokens.where(tokens != ignore, padding)}, y
    ids = named.get("input_ids")
    if ids is not None and ids.shape == y.shape:
        same = ((y == ids) | (y == ignore)).all()
        moved = ((y[:, :-1] == ids[:, 1:]) | (y[:, :-1] == ignore)).all()
        labels = bool(same and (labels or not moved)) or (labels and not moved)
    return x, functional.pad(y[:, 1:], (0, 1), value=ignore) if labels else y
