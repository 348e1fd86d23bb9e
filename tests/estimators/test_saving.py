"""An estimator's file, and pickles of other releases."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pyro_empatch import load
from pyro_empatch.estimators import EnsemblePatchClassifier, EnsemblePatchRegressor

from ..scenarios import classifier

RECORDED = Path(__file__).parent / "recorded"
SMALL = {"num_components": 2, "width": 4, "depth": 1, "max_steps": 8, "random_state": 0}


def table():
    rows = np.arange(60)
    frame = pd.DataFrame(
        {
            "size": np.where(rows % 7, np.sin(rows), np.nan),
            "price": [f"${1000 + row * 37 % 50:,.2f}" for row in rows],
            "town": np.array(["Ayr", "<b>Ely</b>", "Rye"])[rows % 3],
            "at": pd.date_range("2020", periods=60, freq="9D", tz="Europe/Paris"),
            "days": 1 + rows % 4,
        }
    )
    return frame, rows % 3 + rows // 20


def fitted(kind):
    frame, y = table()
    if kind == "classes":
        labels = pd.DataFrame({"first": np.array(list("abcde"))[y], "second": y > 1})
        return EnsemblePatchClassifier(**SMALL).fit(frame, labels)
    if kind == "counts":
        estimator = EnsemblePatchRegressor(distribution="count", exposure="days", **SMALL)
        return estimator.fit(frame, y, groups=np.arange(60) // 3)
    return EnsemblePatchRegressor(validation="latest", **SMALL).fit(frame, 1e9 + y)


def answers(estimator):
    frame = table()[0][:6].assign(days=2)
    frame.loc[0, "town"], frame.loc[1, "price"] = "Rome", None
    frame["at"] += pd.to_timedelta(np.arange(6) * 150, "D")
    if isinstance(estimator, EnsemblePatchClassifier):
        return np.column_stack(estimator.predict_proba(frame))
    moments = estimator.predict(frame, return_std=True)
    return np.column_stack([*moments, estimator.predict_interval(frame)])


KINDS = ["classes", "counts", "forecast"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_and_a_pickle_hold_the_whole_estimator(kind, tmp_path):
    (estimator := fitted(kind)).save(tmp_path / "fit")
    for other in (type(estimator).load(tmp_path / "fit"), pickle.loads(pickle.dumps(estimator))):
        assert other.get_params() == estimator.get_params()
        np.testing.assert_array_equal(answers(other), answers(estimator))
        np.testing.assert_array_equal(other.sample(table()[0]), estimator.sample(table()[0]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_of_format_4_predicts_as_it_did(kind):
    owner = EnsemblePatchClassifier if kind == "classes" else EnsemblePatchRegressor
    estimator = owner.load(RECORDED / f"{kind}.safetensors")
    np.testing.assert_allclose(
        answers(estimator), np.loadtxt(RECORDED / f"{kind}.txt"), 1e-12, 1e-4
    )


def test_a_file_names_the_call_that_opens_it():
    with pytest.raises(ValueError, match="holds an EnsemblePatchClassifier"):
        EnsemblePatchRegressor.load(RECORDED / "classes.safetensors")
    with pytest.raises(ValueError, match="its class's load"):
        load(RECORDED / "classes.safetensors", *classifier())


def test_a_pickle_of_the_last_release_says_what_to_do():
    pytest.importorskip("numpy._core", reason="NumPy 1.26.0 opens no pickle of NumPy 2.")
    with pytest.raises(ValueError, match=r"pickled by another release.* fit it again"):
        pickle.loads((RECORDED / "c67937b.pickle").read_bytes())
