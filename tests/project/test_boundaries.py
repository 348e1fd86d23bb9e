"""Imports run one way, and a package keeps its private names to itself."""

import ast
import graphlib
import re

import pytest

from ..scenarios import ROOT

PACKAGE = ROOT / "pyro_empatch"
LAYERS = ["_core", "network", "_program", "posterior", "guide", "prediction", "laplace", "storage"]
LAYERS += ["training", "sampling", "diagnostics", "deployment", "integrations", "estimators"]
USERS = [
    path for top in ("benchmarks", "tutorials", "models") for path in (ROOT / top).rglob("*.py")
]


def sources(layer):
    return list((PACKAGE / layer).rglob("*.py"))


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def foreign_names(syntax):
    """Private attributes that are used here, but that no class here defines."""
    used, defined = set(), {"_fields", "_replace"}  # A named tuple's are public.
    for node in syntax:
        if isinstance(node, ast.Attribute):
            own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if own else used).add(node.attr)
        elif isinstance(node, ast.ClassDef):
            for item in node.body:
                defined.add(
                    getattr(item, "name", None) or getattr(getattr(item, "target", 0), "id", "")
                )
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            used.add(str(getattr(node.args[1], "value", "")))
    return set(filter(is_private, used - defined))


def private_imports(syntax):
    """Absolute imports of a private module or name."""
    paths = []
    for node in syntax:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            paths += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
    return [path for path in paths if any(map(is_private, path.split(".")))]


def test_every_part_of_the_package_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*LAYERS, "__init__"}


def imported_by(path):
    """The package's own files that a file imports."""
    files = set()
    for node in nodes([path]):
        if isinstance(node, ast.ImportFrom) and node.level:
            assert not any(is_private(alias.name) for alias in node.names), path
            target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            if target != PACKAGE:
                files.add(target / "__init__.py" if target.is_dir() else target.with_suffix(".py"))
        elif isinstance(node, ast.ImportFrom):
            assert node.module.partition(".")[0] not in ("models", "benchmarks", "pyro_empatch")
    return files


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    graph = {path: imported_by(path) for path in sources(layer)}
    used = {path.relative_to(PACKAGE).parts[0] for files in graph.values() for path in files}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])
    graphlib.TopologicalSorter(graph).prepare()
    assert not private_imports(nodes(graph))


@pytest.mark.parametrize("layer", LAYERS)
def test_no_package_uses_anothers_private_attributes(layer):
    assert not foreign_names(nodes(path for path in sources(layer) if path.name != "foreign.py"))


def identifiers(path):
    """The names in a file's code and imports, without those of torch's Laplace distribution."""
    fields = ("id", "attr", "name", "arg", "module")
    names = {getattr(node, field, None) for node in nodes([path]) for field in fields}
    return {name for name in names if isinstance(name, str)} - {"Laplace"}


@pytest.mark.parametrize(
    ("rooms", "words"),
    [
        (["laplace"], "laplace|posthoc|ggn|kfac|(^|_)ood_"),
        (["posterior", "sampling"], r"whiten|^posterior\b"),
    ],
)
def test_a_capability_stays_in_its_room(rooms, words):
    outside = [path for layer in LAYERS if layer not in rooms for path in sources(layer)]
    mentions = [
        path.name
        for path in outside
        if any(re.search(words, name, re.IGNORECASE) for name in identifiers(path))
    ]
    assert 0 < len(mentions) <= 12, mentions


def test_benchmarks_and_tutorials_use_the_public_api_alone():
    syntax = nodes(USERS)
    assert not private_imports(syntax) and not foreign_names(syntax)
    inner = r"pyro_empatch\.(_|(?!integrations\.(lightning|transformers) )\w+\.\w+ import)"
    assert not any(re.search(inner, path.read_text()) for path in USERS)


def test_these_checks_can_fail():
    code = "from a._b import c\nguide._locs\ngetattr(model, '_points')\nself._own = x._own"
    syntax = list(ast.walk(ast.parse(code)))
    assert private_imports(syntax) == ["a._b.c"] and foreign_names(syntax) == {"_locs", "_points"}
