"""Switch networks between training and evaluation, and put them back."""

import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


@contextmanager
def module_mode(model: object, *, training: bool) -> Iterator[Collection[nn.Module]]:
    """Run ``model`` in one mode, then restore each module's own. Yields the modules switched.

    A hand-written model may reach its networks through a closure, so they are caught as they
    are called.
    """
    before: dict[nn.Module, bool] = {}
    thread = threading.get_ident()

    def switch(root: nn.Module, _: object = None) -> None:
        if root not in before and threading.get_ident() == thread:
            before.update({m: m.training for m in root.modules() if m not in before})
            root.train(training)

    with ExitStack() as stack:
        if isinstance(model, nn.Module):
            switch(model)
        else:
            stack.callback(register_module_forward_pre_hook(switch).remove)
        try:
            yield before.keys()
        finally:
            for module, was_training in before.items():
                module.training = was_training
