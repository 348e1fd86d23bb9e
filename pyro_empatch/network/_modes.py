"""Switch networks between training and evaluation, and put them back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


@contextmanager
def module_mode(model: Any, *, training: bool) -> Iterator[list[nn.Module]]:
    """Run ``model`` in one mode, then restore each module's own. Yields the modules switched.

    A hand-written model may reach its networks through a closure, so they are caught as they
    are called.
    """
    before: dict[nn.Module, bool] = {}
    modules: list[nn.Module] = []

    def switch(root: nn.Module, _: Any = None) -> None:
        if root not in before:
            for module in root.modules():
                if module not in before:
                    before[module] = module.training
                    modules.append(module)
            root.train(training)

    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            switch(model)
        else:
            stack.callback(register_module_forward_pre_hook(switch).remove)
        try:
            yield modules
        finally:
            for module, was_training in before.items():
                module.training = was_training
