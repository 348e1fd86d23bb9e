import ast
import importlib
import re

import matplotlib.pyplot as plt
import pytest

from benchmarks import report

from ..scenarios import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    "_data",
    "_family",
    "network",
    "guide",
    "prediction",
    "storage",
    "training",
    "diagnostics",
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, after the README's first one."""
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for code in dict.fromkeys([examples(PAGES[0])[0], *examples(page)]):
        exec(compile(code, page.name, "exec"), namespace)
    plt.close("all")
    assert namespace["scores"]["accuracy"] > 0.75


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_tables_match_the_results(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    assert report.filled(text) == text, "Run python -m benchmarks.report"


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    for module in ["", *(f".{layer}" for layer in LAYERS[2:])]:
        for name in importlib.import_module(f"pyro_empatch{module}").__all__:
            assert f"`{name}" in reference, name


def test_imports_run_one_way():
    for rank, layer in enumerate(LAYERS):
        for path in (ROOT / "pyro_empatch" / layer).glob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    top = (node.module or "").partition(".")[0]
                    assert top != "models" and (node.level != 2 or top in LAYERS[:rank]), path


def test_heavy_packages_are_imported_only_when_used():
    heavy = "{'arviz', 'matplotlib', 'pandas', 'torchmetrics', 'xarray'}"
    script = f"import sys, pyro_empatch; print({heavy} & set(sys.modules))"
    assert python("-c", script).stdout.strip() == "set()"
