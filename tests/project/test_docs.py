import importlib
import re

import matplotlib.pyplot as plt
import pytest

from benchmarks import report

from ..scenarios import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC = ["network", "guide", "prediction", "storage", "training", "diagnostics"]
PUBLIC += ["sampling", "deployment", "estimators"]
PUBLIC += ["integrations.lightning", "integrations.transformers"]
STARTS = {
    "pyro-model.md": "3.5 < posterior.mean()['mu'] < 5.5",  # NUTS gives 4.4.
    "autonormal.md": "abs(again.mean(heights)['mean'] - heights.mean()) < 0.25",
    "network.md": "(probabilities.argmax(1) == y[1400:]).float().mean() > 0.85",
    "retrofit.md": "prediction.unfamiliarity[-1] > 0.95",
    "tables.md": "future['Body Mass (g)'].between(lower, upper).mean() > 0.75",
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order, after the README's, unless it is a starting page."""
    monkeypatch.chdir(tmp_path)
    namespace, before = {}, [] if page.name in STARTS else examples(PAGES[0])
    for code in dict.fromkeys([*before, *examples(page)]):
        exec(compile(code, page.name, "exec"), namespace)
    plt.close("all")
    assert eval(STARTS.get(page.name, "scores['accuracy'] > 0.75"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_tables_match_the_results(page):
    text = page.read_text()
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    assert report.filled(text) == text, "Run python -m benchmarks.report"


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    for module in ["", *(f".{layer}" for layer in PUBLIC)]:
        for name in importlib.import_module(f"pyro_empatch{module}").__all__:
            assert f":: {name}\n" in reference, name


def test_heavy_packages_are_imported_only_when_used():
    heavy = "{'arviz', 'lightning', 'matplotlib', 'pandas', 'sklearn', 'transformers', 'xarray'}"
    script = f"import sys, pyro_empatch; print({heavy} & set(sys.modules))"
    assert python("-c", script).stdout.strip() == "set()"
