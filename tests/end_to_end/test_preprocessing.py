import collections
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import tensorflow_transform as tft
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from ffm_model.export.model import Model
from pipelines import FfmError, evaluate, fit, preprocess, read_records
from pipelines.demo.synthetic import ClickLog
from tests.helpers import (
    MIXED_SCHEMA,
    compute_naive_logit,
    load_features,
    make_mixed_rows,
    make_raw_tensors,
    read_named_rows,
    read_record_rows,
    write_csv,
)


def preprocess_columns(tmp_path, fields, columns, valid=None, **schema):
    """Preprocesses columns with alternating labels, and returns the run."""
    paths = []
    for name, split_columns in (("train", columns), ("valid", valid or columns)):
        cells = zip(*split_columns.values(), strict=True)
        rows = [
            {"y": i % 2} | dict(zip(split_columns, row, strict=True)) for i, row in enumerate(cells)
        ]
        paths.append(write_csv(tmp_path / f"{name}.csv", rows))
    preprocess({"label": "y", "fields": fields, **schema}, paths[0], tmp_path / "run", paths[1])
    return tmp_path / "run"


def read_column(run, split, key):
    return np.concatenate([batch[key] for batch in read_records(run, split)])


def test_ages_fall_in_bins_that_include_their_lower_edge(tmp_path):
    fields = {"age": {"type": "numeric", "edges": [0, 10, 20, 30, 100]}}
    run = preprocess_columns(
        tmp_path, fields, {"age": [10, 19, 20, 22, 22, 34, -1, 100, "inf", "NA"]}
    )
    bins = ["[10, 20)"] * 2 + ["[20, 30)"] * 3 + ["[30, 100)", "[-inf, 0)"] + ["[100, inf)"] * 2
    assert read_named_rows(run) == [{f"age in {b}": 1} for b in bins] + [{"age is missing": 1}]
    assert "ids" in tft.TFTransformOutput(str(run / "transform")).transformed_feature_spec()


def test_features_come_from_training_rows_only(tmp_path):
    fields = {
        "a": {"type": "categorical", "min_count": 3},
        "b": {"type": "categorical", "min_count": 1, "max_size": 2},
        "q": {"type": "numeric", "binning": "quantile", "num_bins": 4},
        "t": {"type": "numeric", "encoding": "token"},
    }
    train = {
        "a": "xxxyyzzz",
        "b": "dcbbbcda",
        "q": range(8),
        "t": [1e-7, 2e-7] * 2 + [0, -0.0, 5, ""],
    }
    valid = {"a": ["y", "y", "y", ""], "b": "aaac", "q": [99] * 4, "t": [5, 5, -0.0, 2e-7]}
    run = preprocess_columns(tmp_path, fields, train, valid)
    features = load_features(run).fields
    assert [features[name].tokens.to_pylist() for name in "abt"] == [
        ["x", "z"],
        ["b", "c"],
        [0, 1e-7, 2e-7],
    ]
    assert features["q"].edges == (2, 4, 6)
    assert [list(row) for row in read_named_rows(run, "valid")[2:]] == [
        ["a is unseen", "b is unseen", "q in [6, inf)", "t=0"],
        ["a is missing", "b=c", "q in [6, inf)", "t=2e-7"],
    ]


def test_edge_case_tokens_get_distinct_features(tmp_path):
    tokens = ["NA", "null", "a\nb", "a\rb", "a b", "12345678901234567890", "12345678901234567891"]
    run = preprocess_columns(tmp_path, {"c": "categorical"}, {"c": [*tokens, ""] * 2})
    assert read_named_rows(run)[:8] == [{f"c={token}": 1} for token in tokens] + [
        {"c is missing": 1}
    ]


def test_multi_valued_cells_lose_nothing(tmp_path):
    many = [f"t{i}" for i in range(400)]
    cells = ["", " | ", "a|b", "a| a |b|", "|".join(many)]
    fields = {"g": {"type": "categorical", "separator": "|", "min_count": 1}}
    run = preprocess_columns(tmp_path, fields, {"g": cells}, {"g": [*cells, "new|newer|a"]})
    assert read_named_rows(run, "valid") == [
        {"g is missing": 1},
        {"g is missing": 1},
        pytest.approx({"g=a": 0.5**0.5, "g=b": 0.5**0.5}),
        pytest.approx({"g=a": 2 / 5**0.5, "g=b": 1 / 5**0.5}),
        pytest.approx({f"g={token}": 1 / 20 for token in many}),
        pytest.approx({"g is unseen": 2 / 5**0.5, "g=a": 1 / 5**0.5}),
    ]


def test_values_and_weights_are_scaled_and_bounded(tmp_path):
    fields = {
        "v": {"type": "numeric", "encoding": "value"},
        "w": {"type": "categorical", "separator": " ", "weighted": True},
    }
    train = {"v": [90, 100, 110] * 20 + [1e30], "w": ["a:30 b:40"] * 60 + ["a:1e30"]}
    valid = {"v": [105, 1e30, "-inf", ""], "w": ["a:25", "b:1e99", "a:10 a:-5", ""]}
    assert read_named_rows(preprocess_columns(tmp_path, fields, train, valid), "valid") == [
        {"v": 0.5, "w=a": 0.5},
        {"v": 4, "w=b": 4},
        pytest.approx({"v": -4, "w=a": 0.1}),
        {"v is missing": 1, "w is missing": 1},
    ]


def test_hour_weekday_and_hash_buckets_are_derived_in_the_graph(tmp_path):
    fields = {"h": "hour", "d": "weekday", "id": {"type": "categorical", "hash_buckets": 1000}}
    times = ["2027-01-02T23:30:00-02:00", "1709251199", ""]
    run = preprocess_columns(tmp_path, fields, {"t": times, "id": ["x", " x", ""]}, time="t")
    bucket = tf.strings.to_hash_bucket_fast("x", 2**63 - 1).numpy() % 1000
    assert [list(row) for row in read_named_rows(run)] == [
        ["h=1", "d=Sunday", f"id in bucket {bucket}"],
        ["h=23", "d=Thursday", f"id in bucket {bucket}"],
        ["h is missing", "d is missing", "id is missing"],
    ]


def test_degenerate_numeric_columns_give_a_finite_model(tmp_path):
    generators = {
        "absent": lambda i: "",
        "constant": lambda i: 7,
        "sparse": lambda i: i * (i % 50 == 0),
        "extreme": lambda i: [1e30, "inf", "-inf", -5, 1.7e308, -1.7e308, 1e-320][i % 7],
    }
    names = [
        (name_prefix, encoding)
        for name_prefix in generators
        for encoding in ("bins", "value", "token")
    ]
    schema = {"label": "y", "fields": {k + e: {"type": "numeric", "encoding": e} for k, e in names}}
    rows = [
        {"y": int(i % 7 == 1)} | {k + e: generators[k](i) for k, e in names} for i in range(700)
    ]
    fit(schema, write_csv(tmp_path / "d.csv", rows), tmp_path / "run")
    assert all(
        np.isfinite(array).all()
        for array in Model(str(tmp_path / "run/model")).read_weights().values()
    )
    assert evaluate(tmp_path / "run", tmp_path / "d.csv")["auc"] == 1


def test_records_do_not_depend_on_how_the_rows_were_split(tmp_path, monkeypatch):
    schema = {name: value for name, value in MIXED_SCHEMA.items() if name != "time"}
    schema["fields"] = {name: field for name, field in schema["fields"].items() if name != "hour"}
    schema["fields"]["when"] = {"type": "categorical", "max_size": 5}
    rows = [
        row | {"when": row["when"] if i % 3 else i % 4}
        for i, row in enumerate(make_mixed_rows(300, 0))
    ]
    monkeypatch.setattr("pipelines.preprocessing.features.vocabulary.MAX_EXACT_TOKENS", 3)
    monkeypatch.setattr("pipelines.preprocessing.features.vocabulary.MIN_CAPACITY", 40)
    preprocess(
        schema,
        write_csv(tmp_path / "all.csv", rows),
        tmp_path / "one",
        beam_args=["--direct_num_workers=1"],
    )
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 2000)
    monkeypatch.setattr("pipelines.preprocessing.parts._JOINED_FILES", 1)
    write_csv(tmp_path / "part-0.csv", rows[:77])
    write_csv(
        tmp_path / "part-1.csv", [dict(reversed(row.items())) for row in rows[77:]], delimiter="\t"
    )
    preprocess(schema, tmp_path / "part-*", tmp_path / "many", beam_args=["--runner=DirectRunner"])
    assert len(list((tmp_path / "many/records").glob("train-*"))) > 5
    for split in ("train", "valid"):
        assert read_named_rows(tmp_path / "one", split) == read_named_rows(tmp_path / "many", split)
    assert len(read_record_rows(tmp_path / "one", "valid")) == pytest.approx(30, abs=1)
    assert set(load_features(tmp_path / "many").fields["when"].tokens.to_pylist()) >= set("0123")


def test_with_a_time_column_the_newest_rows_are_held_out(tmp_path, small_blocks):
    days = np.random.default_rng(0).permutation(np.repeat(np.arange(1, 26), 8))
    rows = [{"y": i % 2, "t": f"2026-01-{day:02}", "day": day} for i, day in enumerate(days)]
    schema = {"label": "y", "time": "t", "fields": {"day": {"type": "numeric", "edges": [23, 24]}}}
    preprocess(schema, write_csv(tmp_path / "d.csv", rows), tmp_path / "run")
    valid_counts = collections.Counter(
        name for row in read_named_rows(tmp_path / "run", "valid") for name in row
    )
    assert valid_counts == {"day in [24, inf)": 16, "day in [23, 24)": pytest.approx(4, abs=2)}


def test_weighted_and_aggregated_rows_give_their_rates(tmp_path):
    rows = [
        {"c": "a", "clicks": 1, "views": 10, "w": 3},
        {"c": "a", "clicks": 5, "views": 10, "w": 1},
    ]
    rows = [*rows, {"c": "b", "clicks": 9, "views": 10, "w": 1}] * 300 + [rows[0] | {"clicks": 11}]
    schema = {
        "label": {"column": "clicks", "impressions": "views"},
        "weight": "w",
        "fields": {"c": "categorical"},
    }
    metrics = fit(schema, write_csv(tmp_path / "d.csv", rows), tmp_path / "run")
    assert metrics["rows"]["rejected_by_reason"] == {"'clicks' is more than 'views'": 1}
    serve = tf.saved_model.load(tmp_path / "run/model").signatures["serving_default"]
    np.testing.assert_allclose(
        serve(c=tf.constant(["a", "b"]))["probability"], [0.2, 0.9], atol=0.015
    )


@pytest.mark.parametrize("already", [False, True])
def test_negative_sampling_keeps_probabilities_calibrated(tmp_path, already):
    log = ClickLog((10, 5), num_numeric=0, num_pairs=1)
    rows, _ = log.draw_rows(60_000, seed=0)
    if already:
        rows = rows.filter(rows["click"].to_numpy() + (np.arange(60_000) % 5 == 0) > 0)
    pq.write_table(rows, tmp_path / "d")
    true_model_loss = log.write_csv(tmp_path / "test.csv", 40_000, seed=1)
    schema = log.schema() | {"negative_sampling": {"rate": 0.2, "already": already}}
    metrics = fit(schema, tmp_path / "d", tmp_path / "run")
    counts = metrics["rows"]
    negatives = (rows["click"].to_numpy() == 0).sum()
    assert counts["read"] == len(rows) == counts["used"] + counts["sampled_out"]
    assert counts["sampled_out"] == pytest.approx(0 if already else 0.8 * negatives, rel=0.02)
    assert evaluate(tmp_path / "run", tmp_path / "test.csv")["calibration"] == pytest.approx(
        1, abs=0.04
    )
    assert metrics["best"]["valid_loss"] == pytest.approx(true_model_loss, rel=0.06)


SIMPLE_SCHEMA = {"label": "y", "fields": {"c": "categorical"}}


def write_labels(path, labels):
    return write_csv(path, [{"y": label, "c": f"c{i % 3}"} for i, label in enumerate(labels)])


def test_rejected_rows_are_counted_and_kept_and_too_many_fail(tmp_path):
    run = tmp_path / "run"
    manifest = preprocess(
        SIMPLE_SCHEMA, write_labels(tmp_path / "d.csv", [0, 1] * 99 + ["maybe", 1]), run
    )
    assert str(manifest.rows) == "200 rows read = 199 used + 1 rejected + 0 sampled out"
    assert len(read_record_rows(run)) + len(read_record_rows(run, "valid")) == 199
    [reject] = [json.loads(path.read_text()) for path in (run / "rejected").iterdir()]
    assert (reject["file"], reject["line"], reject["text"]) == (
        str(tmp_path / "d.csv"),
        200,
        "maybe,c0",
    )

    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    with pytest.raises(FfmError, match=r"(?s)3 of the 103 rows.*line 102 \('2'\): '2,c1'"):
        preprocess(SIMPLE_SCHEMA, write_labels(tmp_path / "d.csv", [0, 1] * 50 + [2] * 3), run)
    assert all(path.read_bytes() == data for path, data in before.items())
    assert len(next((run / "rejected/failed-run").iterdir()).read_text().splitlines()) == 3


@pytest.mark.parametrize(
    ("labels", "valid", "message"),
    [
        ([1] * 50, None, "training rows have only one class"),
        ([0, 1] * 25, [0] * 40, "validation rows have only one class"),
        (["yes", "no"] * 25, None, r"(?s)None of the 50 rows.*positive: \[yes\]"),
        ([0, 1, -1] * 20, None, "both 0 and -1"),
        ([0, 1], None, "validation set is empty"),
        ([0, 1] * 25, [], "validation files hold no rows"),
    ],
)
def test_rows_that_cannot_train_a_model_give_a_clear_error(tmp_path, labels, valid, message):
    (tmp_path / "v.csv").write_text("y,c\n" + "".join(f"{label},c0\n" for label in valid or []))
    with pytest.raises(FfmError, match=message):
        fit(
            SIMPLE_SCHEMA,
            write_labels(tmp_path / "d.csv", labels),
            tmp_path / "run",
            valid is not None and tmp_path / "v.csv",
        )
    assert not (tmp_path / "run/model").exists()


def test_named_labels_are_the_only_ones_accepted(tmp_path):
    label = {"column": "y", "positive": [">50K", ">50K."], "negative": ["<=50K"]}
    path = write_labels(tmp_path / "d.csv", [" >50K", ">50k.", "<=50K", "1"])
    preprocess(
        SIMPLE_SCHEMA | {"label": label, "max_rejected_share": 0.5}, path, tmp_path / "run", path
    )
    assert read_column(tmp_path / "run", "train", "label").tolist() == [1, 1, 0]


def test_a_directory_of_user_files_is_not_replaced(tmp_path):
    (tmp_path / "records").mkdir()
    path = write_labels(tmp_path / "records/d.csv", [0, 1] * 20)
    with pytest.raises(FfmError, match="not written by ffm"):
        preprocess(SIMPLE_SCHEMA, path, tmp_path)
    assert path.exists()


TEXT = st.text('ab1.0 |,"\n\u00a0é年', max_size=5)
NUMBERS = st.floats() | st.sampled_from([0.0, 10.0, 20.0])


@settings(max_examples=4, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(
    st.lists(st.tuples(TEXT, TEXT, NUMBERS, NUMBERS, NUMBERS), min_size=25, max_size=28),
    st.booleans(),
)
def test_any_raw_row_is_served_as_its_record_is_scored(tmp_path, cells, as_parquet):
    fields = {
        "c": "categorical",
        "m": {"type": "categorical", "separator": "|"},
        **{name: {"type": "numeric", "encoding": name} for name in ("bins", "value", "token")},
    }
    schema = {"label": "y", "fields": fields}
    rows = [{"y": i % 2} | dict(zip(fields, row, strict=True)) for i, row in enumerate(cells)]
    for name, part in (("train", rows[:15] * 4), ("valid", rows)):
        if as_parquet:
            pq.write_table(pa.Table.from_pylist(part), tmp_path / name)
        else:
            write_csv(tmp_path / name, part)
    fit(schema, tmp_path / "train", tmp_path / "run", tmp_path / "valid", epochs=2)
    model = Model(str(tmp_path / "run/model"))
    logits = [
        compute_naive_logit(model.read_weights(), row, 5)
        for row in read_record_rows(tmp_path / "run", "valid")
    ]
    served = tf.saved_model.load(model.directory).signatures["serving_default"](
        **make_raw_tensors(schema, rows)
    )
    np.testing.assert_allclose(served["probability"], tf.sigmoid(logits), atol=1e-5)


@pytest.mark.parametrize("is_hashed", [False, True])
@pytest.mark.parametrize(("limit", "size"), [("MAX_TOKENS", 102), ("MAX_TOKEN_BYTES", 1002)])
def test_vocabularies_too_large_for_a_model_are_rejected(
    tmp_path, monkeypatch, limit, size, is_hashed
):
    rows = [{"y": i % 3 // 2, "a": "ab"[i % 2], "url": f"{i % 100:x>10}"} for i in range(1000)]
    schema = {"label": "y", "fields": {"a": "categorical", "url": "categorical"}}
    data = write_csv(tmp_path / "d.csv", rows)
    monkeypatch.setattr(
        "pipelines.preprocessing.features.vocabulary.MAX_EXACT_TOKENS", 10 if is_hashed else 1000
    )
    monkeypatch.setattr(f"pipelines.preprocessing.features.analyze.{limit}", size)
    assert preprocess(schema, data, tmp_path / "run").field_sizes == [4, 102]
    monkeypatch.setattr(f"pipelines.preprocessing.features.analyze.{limit}", size - 1)
    with pytest.raises(FfmError, match=f"would hold {size:,} .* the largest, 'url'"):
        preprocess(schema, data, tmp_path / "run")


def test_many_small_files_make_few_shards_of_the_same_rows(tmp_path, monkeypatch):
    rows = make_mixed_rows(600, 0)
    for start in range(0, 600, 3):
        write_csv(tmp_path / f"part-{start:03}.csv", rows[start : start + 3])
    preprocess(MIXED_SCHEMA, write_csv(tmp_path / "all.csv", rows), tmp_path / "one")
    for name, max_files, max_shards in (("joined", 100, 2), ("grouped", 1, 16)):
        monkeypatch.setattr("pipelines.preprocessing.parts._JOINED_FILES", max_files)
        manifest = preprocess(MIXED_SCHEMA, tmp_path / "part-*", tmp_path / name)
        assert max_shards // 2 <= len(manifest.splits["train"].shards) <= max_shards
        for split in ("train", "valid"):
            assert read_named_rows(tmp_path / "one", split) == read_named_rows(
                tmp_path / name, split
            )
