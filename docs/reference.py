"""Write ``api.md`` from the docstrings of the public names: ``python -m docs.reference``.

The page is plain Markdown, so it can be read in a clone. A public name without a docstring is an
error, and so is an argument that neither its docstring nor the page's first table explains.
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
PACKAGE = "pyro_empatch"
MODULES = ["", ".network", ".guide", ".training", ".integrations.lightning"]
MODULES += [".integrations.transformers", ".prediction", ".sampling", ".diagnostics"]
MODULES += [".deployment", ".estimators", ".laplace", ".storage"]

BUILT_FOR_THE_USER = {"Chains", "Epoch", "Evidence", "GuideEnsemble", "History", "LiftedModel"}
BUILT_FOR_THE_USER |= {"Prediction", "Report", "Served"}
"""Classes that users are given, whose constructors are not public."""
INTERNAL = {
    "Conformal": "limits",
    "LiftedModel": "bind change_owner forget_calibration set_sites",
    "Likelihood": "check_targets fingerprint heads inputs log_likelihood match_labels nll notice "
    "output_axis parts placed reset_temperature reshapes_loss targets temperature_shape tensor_of",
    "Prediction": "in_row_order read support",
    "Recipe": "choose choose_nothing ending numbered_batches trial",
    "Served": "train",
}
"""Members that only the package's own parts call."""
SHARED = {
    "model": "A Pyro model: what `lift` or `retrofit` returned, or one that you wrote.",
    "guide": "The model's guide. Most functions also take Pyro's own guides.",
    "net": "A `torch.nn.Module`.",
    "data": "Rows with their targets, in [any form that `fit` takes](training.md#data).",
    "x": "Inputs, with the rows first.",
    "X": "A table: a data frame or a two-dimensional array.",
    "y": "The rows' targets.",
    "args, kwargs": "The model's own arguments.",
    "prediction": "What `predict` returned.",
    "predictions": "One such prediction, or a mapping of named ones.",
    "num_samples": "The number of draws. By default it is chosen as in `predict`.",
    "batch_size": "The number of rows that are run at a time.",
    "site": "The observed site or head that is meant, where the model has several.",
    "seed": "A number or a `torch.Generator`, which decides the draws.",
    "random_state": "A number or a NumPy `RandomState`, as in scikit-learn.",
    "sample_weight": "How often each row counts.",
    "create_plates": "A function that makes the model's plates, as for Pyro's autoguides.",
    "prob": "The probability that an interval or a set is to hold.",
    "progress": "Whether to show a bar, and print what was chosen.",
    "path": "A file's name.",
    "ax": "Matplotlib's axes to draw on. By default a new figure is made.",
}
_WIDTH = 100


def page() -> str:
    """The whole reference. A name that several modules offer stands under the first."""
    seen: list[object] = []
    contents, sections = [], []
    for suffix in MODULES:
        module = importlib.import_module(PACKAGE + suffix)
        names = [name for name in module.__all__ if getattr(module, name) not in seen]
        if not names:
            continue
        seen += [getattr(module, name) for name in names]
        link = f"[`{module.__name__}`](#{module.__name__.replace('.', '')})"
        contents.append(f"| {link} | {', '.join(f'`{name}`' for name in names)} |")
        sections.append(f"## `{module.__name__}`")
        for name in names:
            sections += entries(name, getattr(module, name))
    shared = [f"| `{'`, `'.join(key.split(', '))}` | {text} |" for key, text in SHARED.items()]
    opening = [
        "# API reference",
        "Look up any public name or option here. Only what this page lists is public.\n"
        "`python -m docs.reference` writes it from the docstrings.",
        "\n".join(["| Import from | Names |", "|---|---|", *contents]),
        "These arguments mean the same everywhere, unless an entry says more.",
        "\n".join(["| Argument | Is |", "|---|---|", *shared]),
    ]
    return "\n\n".join(opening + sections) + "\n"


def entries(name: str, public: object) -> Iterator[str]:
    """The paragraphs of a function, or of a class and then of its members."""
    yield f"### `{name}`"
    yield from _entry(name, public, shows_call=name not in BUILT_FOR_THE_USER)
    if inspect.isclass(public):
        for member_name in _members(public):
            yield f"#### `{name}.{member_name}`"
            member = getattr(public, member_name)
            yield from _entry(member_name, member, shows_call=callable(member))


def _members(cls: type) -> list[str]:
    """A class's public methods and properties, but for those that a listed or foreign base has."""
    own = [base for base in cls.__mro__ if base.__module__.startswith(PACKAGE)]
    own = [base for base in own if base is cls or base.__name__ not in INTERNAL]
    others = [base for base in cls.__mro__ if base not in own]
    hidden = {name for base in cls.__mro__ for name in INTERNAL.get(base.__name__, "").split()}
    names = []
    for base in own:
        for name, member in vars(base).items():
            is_member = inspect.isroutine(member) or isinstance(member, property)
            is_member = is_member and not name.startswith("_") and not name.endswith("_request")
            only_overrides = not member.__doc__ and any(hasattr(other, name) for other in others)
            if is_member and not only_overrides and name not in hidden:
                names.append(name)
    return list(dict.fromkeys(names))


def _entry(name: str, public: object, shows_call: bool) -> Iterator[str]:
    if not public.__doc__:
        raise ValueError(f"{name} is public, and has no docstring.")
    text = _markdown(inspect.cleandoc(public.__doc__))
    if shows_call:
        assert callable(public)
        parameters = [p for p in inspect.signature(public).parameters.values() if p.name != "self"]
        explained = {*", ".join(SHARED).split(", "), *re.findall(r"`\**(\w+)", text)}
        if unexplained := [p.name for p in parameters if p.name not in explained]:
            raise ValueError(f"The docstring of {name} does not explain {unexplained}.")
        call = name + str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))
        yield f"```py\n{textwrap.fill(call, _WIDTH, subsequent_indent='    ')}\n```"
    yield text


def _markdown(docstring: str) -> str:
    """A docstring with its literals, literal blocks and fields as Markdown writes them."""

    def fenced(block: re.Match[str]) -> str:
        lead = f"{block[1]}:\n\n" if block[1] else ""
        return f"{lead}```py\n{textwrap.dedent(block[2]).strip()}\n```\n\n"

    text = re.sub(r"^(.*)::\n\n((?:(?:    .*)?\n)+)", fenced, docstring, flags=re.MULTILINE)
    text = re.sub(r"(?<!`)``(?!`)", "`", text)
    return re.sub(r"^:(?:param|ivar) (\w+):", r"- `\1`:", text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
