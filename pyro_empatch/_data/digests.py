"""Hashes of tensors."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from .tensors import Data, as_tensors, tensors_in


def fingerprint(tensors: Mapping[str, Tensor], header: str = "") -> str:
    """SHA-256 of the header, then each tensor's name, type, shape and bytes, in name order."""
    total = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name].detach().cpu()
        total.update(f"{name}|{tensor.dtype}|{tuple(tensor.shape)}".encode())
        flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
        total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()


def digest(nest: Data) -> str:
    """The same for the same numbers, whatever their type or container."""
    total = hashlib.sha256()
    for tensor in tensors_in(as_tensors(nest)):
        own = tensor.detach().to_dense()
        for part in (torch.view_as_real(own) if own.is_complex() else own).reshape(-1).split(2**22):
            total.update(part.to("cpu", torch.float32).contiguous().numpy().data)
    return total.hexdigest()[:16]
