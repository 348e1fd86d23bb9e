"""Pin a release. With its code first on the path: python -m tests.release.record FOLDER."""

import contextlib
import importlib
import inspect
import itertools
import json
import re
import sys
from pathlib import Path

import torch

from pyro_empatch import fit, save
from pyro_empatch.prediction import calibrate

from ..scenarios import ROOT
from . import cases

MODULES = ["", ".diagnostics", ".guide", ".network", ".prediction", ".storage", ".training"]
MODULES += [".deployment", ".estimators"]


def parameters(function):
    """Each parameter's name, kind, and whether it has a default."""
    declared = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, p.default is not p.empty] for p in declared]


def interface():
    """Every public name and member that the manual shows, with the parameters that it shows."""
    signatures, docstrings = {}, []
    for suffix in MODULES:
        module = importlib.import_module(f"pyro_empatch{suffix}")
        for name in module.__all__:
            item = getattr(module, name)
            signatures[f"{module.__name__}:{name}"] = parameters(item)
            docstrings.append(item.__doc__ or "")  # The API reference shows them.
            bases = [c for c in getattr(item, "__mro__", ()) if "pyro_empatch" in c.__module__]
            for key in {key for base in bases for key in vars(base) if not key.startswith("_")}:
                member = getattr(item, key)
                own = parameters(member) if callable(member) else None
                signatures[f"{module.__name__}:{name}.{key}"] = own
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/*.py")]
    code = (re.findall(r"(?s)```.*?```|`[^`]+`|^# %%.*", page.read_text()) for page in pages)
    shown = set(re.findall(r"\w+", " ".join(itertools.chain(*code, docstrings))))
    return {
        key: signature and [p for p in signature if p[1] != "KEYWORD_ONLY" or p[0] in shown]
        for key, signature in signatures.items()
        if set(key.partition(":")[2].split(".")) <= shown
    }


def interrupt(epoch):
    if epoch.number == 3:
        raise KeyboardInterrupt


def files(folder):
    expected = {}
    for name, (build, y) in cases.FILES.items():
        torch.manual_seed(0)
        pair = build()
        for member in getattr(pair[1], "members", [pair]):
            fit(*member, (cases.X, y), epochs=10, lr=0.05, progress=False)
        if name == "ensemble":
            calibrate(*pair, (cases.X, y))
        save(folder / f"{name}.safetensors", *pair, patch_only=name == "patch")
        expected[name] = cases.predicted(*pair).tolist()
    torch.manual_seed(0)
    with contextlib.suppress(KeyboardInterrupt):
        cases.run(cases.resumable(), folder / "checkpoint.safetensors", callbacks=[interrupt])
    torch.manual_seed(0)
    expected["history"] = cases.run(pair := cases.resumable(), None).nll
    expected["resumed"] = cases.predicted(*pair).tolist()
    return expected


def dump(path, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries)]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    dump(target / "interface.json", interface())
    dump(target / "expected.json", files(target))
