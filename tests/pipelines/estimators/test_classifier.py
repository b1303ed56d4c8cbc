import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from pipelines import FFMClassifier, FFMRegressor, predict
from tests.retraining_deployment import make_day_rows

ROWS = pd.DataFrame(make_day_rows(1, 3000))
X = ROWS[["user", "item", "x"]]
Y = ROWS.y.map({0: "stay", 1: "click"})


def test_it_drafts_a_schema_learns_any_two_labels_and_survives_a_pickle(tmp_path):
    model = FFMClassifier(k=4, l2=0.02).fit(X[:2000], Y[:2000], eval_set=[(X[2000:], Y[2000:])])
    assert [field.type for field in model.schema_.fields.values()] == [
        "categorical",
        "categorical",
        "numeric",
    ]
    assert (model.classes_.tolist(), model.metrics_["rows"]["used"]) == (["click", "stay"], 3000)
    assert model.score(X[2000:], Y[2000:]) > 0.72
    probabilities = model.predict_proba(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(X), probabilities)
    model.export(tmp_path)
    np.testing.assert_array_equal(predict(tmp_path, X).probability, probabilities[:, 1])
    assert not hasattr(clone(model), "classes_")
    with pytest.raises(ValueError, match="'x' is not a number"):
        model.predict(X[:2].assign(x=["0.5", "many"]))


def test_it_works_in_a_pipeline_under_cross_validation():
    schema = {"fields": {"x0": "categorical", "x1": "categorical"}}
    steps = make_pipeline(
        FunctionTransformer(pd.DataFrame.to_numpy), FFMClassifier(schema, k=4, l2=0.02)
    )
    assert cross_val_score(steps, X, Y, cv=2, scoring="roc_auc").min() > 0.72


def test_sample_weights_move_the_probabilities():
    rows = pd.DataFrame({"c": ["a"] * 4000})
    labels = np.arange(4000) % 2
    model = FFMClassifier(model="linear").fit(rows, labels, sample_weight=1 + 3 * labels)
    assert model.predict_proba(rows[:1])[0, 1] == pytest.approx(0.8, abs=0.02)


EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A weight is importance. It does not count in min_count or bins as a repeated row does."
    ),
}


@pytest.mark.package
@parametrize_with_checks(
    [FFMClassifier(l2=0.02), FFMRegressor(l2=0.02)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)
