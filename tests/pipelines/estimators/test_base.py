"""What an estimator passes to `fit`, which these tests replace with a recorder."""

import numpy as np
import pandas as pd
import pytest

from ffm_model.config.settings import Settings
from pipelines import FFMClassifier, FFMRegressor

X = pd.DataFrame({"shop": list("abc") * 40, "visits": np.arange(120) % 7})
Y = np.arange(120) % 2


@pytest.fixture(autouse=True)
def record_fit(monkeypatch):
    def train_model(estimator, train, valid):
        estimator.metrics_ = {"valid": valid, "settings": Settings.load(estimator._get_settings())}

    monkeypatch.setattr("pipelines.estimators.base.Estimator._train_model", train_model)
    monkeypatch.setattr("pipelines.estimators.base.Estimator._set_exported_label", lambda *_: None)


@pytest.mark.parametrize("label", ["", "label: {column: shop, positive: a, negative: b}\n"])
@pytest.mark.parametrize("estimator", [FFMClassifier, FFMRegressor])
def test_a_schema_file_needs_no_label(tmp_path, estimator, label):
    path = tmp_path / "fields.yaml"
    path.write_text(label + "holdout: 0.3\nfields: {shop: categorical, visits: numeric}")
    schema = estimator(path).fit(X, Y).schema_
    assert list(schema.fields) == ["shop", "visits"]
    assert schema.holdout == 0.3


@pytest.mark.parametrize(
    "eval_set",
    [
        (X[:3], Y[:3]),
        [X[:3], [0, 1, 0], None],
        [(X[:3], Y[:3])],
        [(X, Y), (X[:3], Y[:3])],
        ([X, Y], (X[:9], Y[:9]), (X[:3], Y[:3], [1, 2, 3])),
    ],
)
def test_the_last_eval_set_is_the_validation_set(eval_set):
    assert len(FFMClassifier().fit(X, Y, eval_set=eval_set).metrics_["valid"]) == 3


@pytest.mark.parametrize("wrap", [lambda pair: pair, lambda pair: [pair, pair]])
def test_an_eval_set_of_two_rows_as_lists_is_one_dataset(wrap):
    eval_set = wrap(([[1, 2], [3, 4]], [0, 1]))
    model = FFMClassifier().fit(np.ones((120, 2)), Y, eval_set=eval_set)
    assert model.metrics_["valid"]["x1"].to_pylist() == [2, 4]


@pytest.mark.parametrize("eval_set", [[], X, (X,), [(X, Y), X]])
def test_a_malformed_eval_set_is_named(eval_set):
    with pytest.raises(ValueError, match="eval_set must be"):
        FFMClassifier().fit(X, Y, eval_set=eval_set)


def test_numpy_scalars_are_settings():
    model = FFMRegressor(
        model=np.str_("fm"), k=np.uint8(3), l2=np.float32(0.5), half=np.True_, random_state=Y[1]
    )
    expected = Settings(model="fm", k=3, l2=0.5, half=True, seed=1)
    assert model.fit(X, Y).metrics_["settings"].model_dump() == expected.model_dump()


@pytest.mark.parametrize("make_generator", [np.random.RandomState, np.random.default_rng])
def test_a_generator_determines_the_seed(make_generator):
    models = [FFMRegressor(random_state=make_generator(seed)).fit(X, Y) for seed in (4, 4, 5)]
    seeds = [model.metrics_["settings"].seed for model in models]
    assert seeds[0] == seeds[1] != seeds[2]
