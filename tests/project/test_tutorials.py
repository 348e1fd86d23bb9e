"""The tutorials, in short form."""

import re
import runpy

import matplotlib.pyplot as plt
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("name", "printed", "written"),
    [
        ("quickstart", "AutoNormal", ["reliability.png", "digits.nc"]),
        ("compare_with_nuts", "elpd_diff", ["marginals.png", "coverage.png"]),
        ("check_in_arviz", "too few: 10 distinct", ["ppc.png", "diabetes.nc"]),
        ("hierarchy", "sensitivity.*elpd.*log evidence.*new firm", ["firms.png", "firms.nc"]),
        ("own_loop", "Lightning learned.*Trainer learned", ["trainer/fit.safetensors"]),
        ("segmentation", "For each pixel", ["segmentation.png"]),
        ("penguins", "intervals hold", ["penguins.png"]),
        ("retrofit", r"Flagged \d% of known", ["band.png", "retrofit.safetensors"]),
        ("serve", r"hold (8[6-9]|9[0-4])%.*Flagged [2-8]%.*within \de-0[5-9]", ["sentiment.onnx"]),
        ("abstain", "Answered", ["abstain.png"]),
        ("language_model", r"(own loss: (\S+).*same weights: \2.*){2}", []),
    ],
)
def test_tutorial(name, printed, written, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SHORT", "1")
    monkeypatch.chdir(tmp_path)
    runpy.run_module(f"tutorials.{name}", run_name="__main__")
    plt.close("all")
    assert re.search(printed, capsys.readouterr().out, re.DOTALL)
    assert all((tmp_path / "output" / file).stat().st_size for file in written)
