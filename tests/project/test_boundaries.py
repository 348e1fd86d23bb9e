"""A package is reached through its ``__init__``, and keeps its private names to itself."""

import ast

import pytest

from ..scenarios import ROOT

PACKAGE = ROOT / "pyro_empatch"
LAYERS = [
    *("_foreign", "_data", "_family", "_network", "_predictive", "_model", "_posterior"),
    *("_guide", "_fits"),
    *("_storage", "network", "guide", "prediction", "storage", "training", "diagnostics"),
    *("deployment", "estimators"),
]
USERS = [
    path for top in ("benchmarks", "tutorials", "models") for path in (ROOT / top).rglob("*.py")
]


def sources(layer):
    return list((PACKAGE / layer).glob("*.py")) or [PACKAGE / f"{layer}.py"]


def nodes(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def foreign_names(found):
    """Private attributes that are used here, but that no class here defines."""
    used, defined = set(), {"_fields", "_replace"}  # A named tuple's are public.
    for node in found:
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


def private_imports(found):
    """Absolute imports of a private module or name."""
    paths = []
    for node in found:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            paths += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
    return [path for path in paths if any(map(is_private, path.split(".")))]


def test_every_part_of_the_package_has_a_layer():
    parts = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {*LAYERS, "__init__"}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way_and_stop_at_the_init(layer):
    found, outward = nodes(sources(layer)), 1 + (PACKAGE / layer).is_dir()
    assert not private_imports(found)
    for node in found:
        if isinstance(node, ast.ImportFrom) and node.level == outward:
            assert node.module in LAYERS[: LAYERS.index(layer)], node.module
            assert not any(is_private(alias.name) for alias in node.names), node.module
        elif isinstance(node, ast.ImportFrom) and not node.level:
            assert node.module.partition(".")[0] not in ("models", "benchmarks", "pyro_empatch")


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_no_package_uses_anothers_private_attributes(layer):
    assert not foreign_names(nodes(sources(layer)))


def test_benchmarks_and_tutorials_use_the_public_api_alone():
    found = nodes(USERS)
    assert not private_imports(found) and not foreign_names(found)
    assert not any("pyro_empatch._" in path.read_text() for path in USERS)


def test_these_checks_can_fail():
    code = "from a._b import c\nguide._locs\ngetattr(model, '_points')\nself._own = x._own"
    found = list(ast.walk(ast.parse(code)))
    assert private_imports(found) == ["a._b.c"] and foreign_names(found) == {"_locs", "_points"}
