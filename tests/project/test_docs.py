import re

import matplotlib.pyplot as plt
import pytest

from benchmarks import report
from docs import reference

from ..scenarios import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
STARTS = {
    "pyro-model.md": "3.5 < posterior.mean()['mu'] < 5.5",  # NUTS gives 4.4.
    "autonormal.md": "again.median() == swapped.median() and report.verdict == 'poor'",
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


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "Run python -m docs.reference"


def test_the_reference_covers_every_module_with_public_names():
    package = ROOT / "pyro_empatch"
    offering = {
        ".".join(path.relative_to(package).with_suffix("").parts)
        .removesuffix("__init__")
        .strip(".")
        for path in package.rglob("*.py")
        if "__all__" in path.read_text()
    }
    assert offering == {module.strip(".") for module in reference.MODULES}


def test_the_reference_refuses_what_is_not_explained():
    def function(model, rate):
        """Do it."""

    with pytest.raises(ValueError, match=r"does not explain \['rate'\]"):
        list(reference.entries("function", function))
    with pytest.raises(ValueError, match="no docstring"):
        list(reference.entries("bare", lambda: None))


def test_the_map_names_files_and_definitions_that_exist():
    text = (ROOT / "docs" / "contributing.md").read_text().partition("## Commands")[0]
    package = ROOT / "pyro_empatch"
    source = "".join(path.read_text() for path in package.rglob("*.py"))
    for name in re.findall(r"`([\w/]+\.py)`", text):
        assert any(package.rglob(name)), name
    for name in re.findall(r"`([A-Za-z_]\w*)`", text):
        assert re.search(rf"\b{name}\b", source) or (package / name).is_dir(), name


def test_heavy_packages_are_imported_only_when_used():
    heavy = "{'arviz', 'lightning', 'matplotlib', 'pandas', 'sklearn', 'transformers', 'xarray'}"
    script = f"import sys, pyro_empatch; print({heavy} & set(sys.modules))"
    assert python("-c", script).stdout.strip() == "set()"
