import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer
from sklearn.utils.estimator_checks import parametrize_with_checks

from pyro_empatch.estimators import EnsemblePatchClassifier, EnsemblePatchRegressor

pytestmark = pytest.mark.slow

SMALL = {"num_components": 2, "width": 24, "depth": 1, "max_steps": 40}


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([EnsemblePatchRegressor(**SMALL), EnsemblePatchClassifier(**SMALL)])
def test_scikit_learns_own_checks(estimator, check):
    needs_a_score = check.func.__name__.endswith(("_train", "_classes"))
    check(estimator if needs_a_score else clone(estimator).set_params(max_steps=2))


def test_a_pipeline_in_two_processes_and_in_a_file(tmp_path):
    x, y = load_iris(return_X_y=True)
    sparse = KBinsDiscretizer(4, strategy="uniform")
    pipeline = make_pipeline(sparse, EnsemblePatchClassifier(**SMALL, random_state=0))
    scores = cross_val_score(pipeline, x, y, cv=2, n_jobs=2)
    assert scores.min() > 0.7
    np.testing.assert_array_equal(scores, cross_val_score(clone(pipeline), x, y, cv=2))
    joblib.dump(pipeline.fit(x, y), tmp_path / "fit")
    loaded = joblib.load(tmp_path / "fit")
    np.testing.assert_array_equal(loaded.predict_proba(x), pipeline.predict_proba(x))
