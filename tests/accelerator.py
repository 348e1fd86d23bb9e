"""A pretended accelerator. Its tensors live on the CPU, but say that they are on ``DEVICE``.

It refuses to mix them with the CPU's, as CUDA does, and counts what would wait for a real one.
"""

import traceback

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE = torch.device("meta")
_STORAGES = {}  # The package keeps some tensors from one call to the next.
READS = {"item", "tolist", "nonzero", "unique", "equal", "allclose", "masked_select"}
READS |= {"__bool__", "__int__", "__float__", "__index__", "__format__"}
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}


def _on_cpu(argument):
    return "cpu" if isinstance(argument, torch.device) and argument == DEVICE else argument


class Accelerator(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.storages, self.waits = _STORAGES, []

    def holds(self, tensor):
        return (
            not torch._C._functorch.is_batchedtensor(tensor) and self._key(tensor) in self.storages
        )

    def _wait(self, name):
        callers = [frame for frame in traceback.extract_stack() if "pyro_empatch" in frame.filename]
        self.waits.append(f"{name} in {callers[-1].name}" if callers else name)

    def _key(self, tensor):
        return tensor.untyped_storage()._cdata

    def _mark(self, result):
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            with torch._C.DisableTorchFunction():
                self.storages[self._key(tensor)] = tensor.untyped_storage()
        return result

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        name, kwargs = func.__name__, kwargs or {}
        if name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        here = any(map(self.holds, tensors))
        if name == "__get__":
            said = {"device": DEVICE, "is_cpu": False} if here else {}
            attribute = said.get(func.__self__.__name__, func(*args))
            return self._mark(attribute) if here else attribute
        asked = [
            argument
            for argument in (*args, kwargs.get("device"))
            if isinstance(argument, torch.device | str)
        ]
        asked = [str(target) == "meta" for target in asked if str(target) in ("cpu", "meta")]
        asked += (
            [self.holds(args[1])]
            if name == "to" and len(tensors) > 1
            else [False] * (name == "cpu")
        )
        args, kwargs = (
            [*map(_on_cpu, args)],
            {key: _on_cpu(argument) for key, argument in kwargs.items()},
        )
        result, goes = func(*args, **kwargs), asked[0] if asked else here
        if name in ("to", "cpu", "as_tensor", "tensor"):
            if (came := bool(tensors) and self.holds(tensors[0])) != goes:
                self._wait(name)
                result = result.clone() if came or tensors else result
            return self._mark(result) if goes else result
        indexes = name in ("__getitem__", "__setitem__") and self.holds(args[0])
        masks = indexes and any(index.dtype == torch.bool for index in tensors[1:])
        strangers = [tensor for tensor in tensors if tensor.dim() and not self.holds(tensor)]
        if here and (name in READS or masks or name == "new_tensor" or strangers):
            self._wait(name)
        if here and (name == "numpy" or (strangers and not indexes and name not in MAY_MIX)):
            raise RuntimeError(f"{name} expected all tensors to be on the CPU, or none.")
        return self._mark(result) if goes and name not in MAY_MIX else result


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        pass
