import numpy as np
import pandas as pd
import pytest

from ffm_model.storage.records import read_manifest
from pipelines import FfmError, evaluate, fit, predict, preprocess, read_records
from tests.helpers import load_features, read_named_rows, read_record_rows

SCHEMA = {"label": "y", "fields": {"u": "categorical", "i": "categorical", "x": "numeric"}}
CLICKS = {"column": "clicks", "impressions": "views"}


def make_clicks(count, seed, users=600):
    rng = np.random.default_rng(seed)
    u = rng.integers(users, size=count)
    i = rng.integers(50, size=count)
    x = rng.random(count)
    probabilities = 1 / (1 + np.exp(1.5 - np.sin(u) - np.sin(3 * i) - 2 * x + 1))
    return pd.DataFrame(
        {"y": (rng.random(count) < probabilities) * 1, "u": u, "i": i, "x": x.round(4)}
    )


def save_csv(frame, path):
    frame.to_csv(path, index=False)
    return path


def test_aggregated_rows_with_one_row_an_item_learn_each_items_rate(tmp_path):
    rows = pd.DataFrame({"item": range(600), "clicks": [10, 400] * 300, "views": 1000})
    path = save_csv(rows, tmp_path / "d.csv")
    run = tmp_path / "run"
    metrics = fit({"label": CLICKS, "fields": {"item": "categorical"}}, path, run)
    predict(run, path, tmp_path / "out.csv")
    actual = pd.read_csv(tmp_path / "out.csv").probability
    np.testing.assert_allclose([actual[::2].mean(), actual[1::2].mean()], [0.01, 0.4], atol=0.004)
    assert (metrics["rows"]["used"], metrics["rows"]["sampled_out"]) == (600, 0)

    # Every impression and click is in one split, and the held-out clicks are binomial.
    train, valid = (next(iter(read_records(run, split))) for split in ("train", "valid"))
    np.testing.assert_allclose(train["weight"] + valid["weight"], 1000)
    valid_clicks = (valid["weight"] * valid["label"]).numpy()
    np.testing.assert_allclose(
        train["weight"] * train["label"] + valid_clicks, rows.clicks, rtol=1e-5
    )
    assert (valid_clicks[1::2].mean(), valid_clicks[1::2].std()) == pytest.approx((40, 6), abs=1)


def test_aggregated_rows_get_the_vocabulary_and_bins_of_the_rows_they_stand_for(tmp_path):
    rng = np.random.default_rng(0)
    views = np.append(rng.integers(1, 9, 90), [400] * 10)
    rows = pd.DataFrame({"c": range(100), "n": range(100), "q": range(100), "views": views})
    rows["clicks"] = rng.binomial(views, np.where(rows.n % 50 < 45, 0.1, 0.6))
    expanded = rows.loc[rows.index.repeat(views)].reset_index(drop=True)
    expanded["clicks"] = (expanded.groupby("c").cumcount() < expanded.clicks) * 1
    fields = {
        "c": {"type": "categorical", "min_count": 5},
        "n": "numeric",
        "q": {"type": "numeric", "binning": "quantile", "num_bins": 8},
    }
    actual = []
    for name, frame, label in (("a", rows, CLICKS), ("b", expanded, "clicks")):
        path = save_csv(frame, tmp_path / f"{name}.csv")
        preprocess({"label": label, "fields": fields}, path, tmp_path / name, path)
        actual.append(load_features(tmp_path / name).fields)
    assert actual[0] == actual[1]
    assert len(actual[0]["c"].tokens) == (views >= 5).sum()


def test_sampling_negatives_keeps_an_aggregated_row_that_has_no_clicks(tmp_path):
    rows = pd.DataFrame({"c": range(100), "clicks": [0, 20] * 50, "views": 100})
    path = save_csv(rows, tmp_path / "d.csv")
    schema = {"label": CLICKS, "fields": {"c": "categorical"}, "negative_sampling": 0.1}
    preprocess(schema, path, tmp_path / "run", path)
    weights = next(iter(read_records(tmp_path / "run")))["weight"]
    np.testing.assert_allclose(weights, [10, 28] * 50)


DUPLICATED = {
    "a join that fans out": lambda rows: rows.loc[rows.index.repeat(3)],
    "a part delivered again": lambda rows: pd.concat([rows, rows[:2000]]),
}


@pytest.mark.parametrize("scenario", DUPLICATED)
def test_duplicates_of_a_row_are_in_one_split(tmp_path, scenario, monkeypatch):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 30_000)
    monkeypatch.setattr("pipelines.preprocessing.parts._JOINED_FILES", 1)
    rows = DUPLICATED[scenario](make_clicks(6000, 0).assign(x=range(6000)))
    x = {"type": "numeric", "encoding": "token", "min_count": 1}
    schema = SCHEMA | {"fields": {"x": x}}
    preprocess(schema, save_csv(rows, tmp_path / "d.csv"), tmp_path / "run")
    train, valid = (read_record_rows(tmp_path / "run", split) for split in ("train", "valid"))
    assert len(valid) == pytest.approx(len(rows) / 10, rel=0.15)
    assert set(map(tuple, train)).isdisjoint(map(tuple, valid))


def test_validation_on_redelivered_rows_holds_on_new_rows(tmp_path):
    rows = make_clicks(12_000, 0, 300)
    schema = {"label": "y", "fields": {"u": "categorical", "i": "categorical"}}
    metrics = fit(schema, pd.concat([rows, rows[5000:10_000]]), tmp_path)
    new_rows = make_clicks(20_000, 1, 300)
    expected = evaluate(tmp_path, new_rows)["normalized_entropy"]
    assert metrics["best"]["valid_loss"] / metrics["base_loss"] == pytest.approx(expected, abs=0.03)
    assert expected < 0.92


def test_a_single_positive_is_reported_as_too_few_for_a_holdout(tmp_path):
    rows = make_clicks(1000, 0).assign(y=lambda frame: (frame.index == 7) * 1)
    with pytest.raises(FfmError, match=r"`holdout` of 0\.1.*--valid"):
        preprocess(SCHEMA, rows, tmp_path)


def test_rows_with_the_same_time_are_not_split_by_file_order(tmp_path):
    rows = make_clicks(8000, 0).assign(t=[f"2027-01-0{1 + n % 4}" for n in range(8000)])
    path = save_csv(rows.sort_values(["t", "y"]), tmp_path / "d.csv")
    schema = {"label": "y", "time": "t", "fields": {"t": "categorical"}}
    preprocess(schema, path, tmp_path / "run")
    valid = read_manifest(str(tmp_path / "run")).splits["valid"]
    assert valid.rows == pytest.approx(800, abs=5)
    assert valid.positive_rate == pytest.approx(rows.y[3::4].mean(), abs=0.005)
    assert {name for row in read_named_rows(tmp_path / "run", "valid") for name in row} == {
        "t=2027-01-04"
    }


def test_weights_of_any_scale_give_the_same_model_or_an_error(tmp_path):
    rows = make_clicks(3000, 0, 30).assign(w=np.random.default_rng(0).uniform(0.1, 1, 3000))

    def fit_loss(weights):
        path = save_csv(rows.assign(w=weights), tmp_path / "d.csv")
        return fit(SCHEMA | {"weight": "w"}, path, tmp_path / "run", l2=0.02)["best"]["valid_loss"]

    assert [fit_loss(rows.w * 1e-25), fit_loss(rows.w * 1e15)] == pytest.approx(
        [fit_loss(rows.w)] * 2, 1e-3
    )
    with pytest.raises(FfmError, match=r"weights in 'w' average .* too small"):
        fit_loss(rows.w * 1e-44)
    with pytest.raises(FfmError, match="weights in 'w' are so uneven"):
        fit_loss(rows.w.mask(rows.index == 5, 1e12))
