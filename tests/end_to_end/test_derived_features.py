"""Crosses, derived columns, shared columns and training-only fields."""

import json
import shutil
import unicodedata

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import yaml

from ffm_model import load
from pipelines import FfmError, fit, predict, preprocess
from tests.helpers import answer, load_features, read_csv, read_named_rows

CODE = """
import tensorflow as tf

def derive(columns):
    outputs = dict(columns)
    outputs["ratio"] = outputs["clicks"] / outputs["views"]
    outputs["city"] = tf.strings.lower(columns["city"], "utf-8")
    outputs["host"] = tf.strings.regex_replace(columns["url"], r"^https://([^/]*).*", r"\\1")
    outputs["is_busy"] = columns["views"] > 50
    return outputs
"""
SCHEMA = {
    "label": "y",
    "derive": "features.py:derive",
    "fields": {
        "user": "categorical",
        "item": {"type": "categorical", "candidate": True},
        "hashed": {"type": "categorical", "column": "user", "hash_buckets": 64},
        "ratio": {"type": "numeric", "edges": [0.5]},
        "city": "categorical",
        "host": {"type": "categorical", "candidate": True},
        "is_busy": "categorical",
        "views": {"type": "numeric", "edges": [30]},
        "exact": {"type": "categorical", "column": "views"},
        "tags": {"type": "categorical", "separator": "|", "brackets": True},
        "position": {"type": "categorical", "training_only": True, "reference": "1"},
        "user_item": {"cross": ["user", "item"]},
        "three": {"cross": ["ratio", "host", "tags"]},
        "buckets": {"cross": ["position", "item"], "hash_buckets": 1000},
    },
}
CROSS_SIGN = " \N{MULTIPLICATION SIGN} "


def make_frame(count, seed):
    rng = np.random.default_rng(seed)
    user, item, position = (rng.integers(n, size=count) for n in (6, 5, 3))
    frame = pd.DataFrame(
        {
            "user": [f"José{n}" for n in user],
            "item": [f"i{n}" for n in item],
            "clicks": rng.integers(20, size=count),
            "views": rng.choice([20, 60], count),
            "city": rng.choice(["Köln", "KÖLN", "Oslo"], count),
            "url": [f"https://h{n % 2}.example/{index}" for index, n in enumerate(item)],
            "tags": rng.choice(["['a', 'b, c']", '["a"]', "[]", "a|d"], count),
            "position": position + 1,
        }
    )
    return frame.assign(y=(rng.random(count) < 0.7 - 0.3 * position + 0.2 * (user == item)) * 1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("derived")
    (directory / "code").mkdir()
    (directory / "code/features.py").write_text(CODE)
    (directory / "code/schema.yaml").write_text(yaml.safe_dump(SCHEMA, sort_keys=False))
    frames = make_frame(3000, 0), make_frame(300, 1)
    fit(directory / "code/schema.yaml", frames[0], directory / "run", frames[1], l2=0.02, epochs=5)
    shutil.rmtree(directory / "code")
    return directory / "run"


def test_records_hold_the_features_that_the_raw_cells_imply(run):
    rows = make_frame(300, 1).itertuples()
    for row, actual in zip(rows, read_named_rows(run, "valid"), strict=True):
        ratio = "ratio in " + ("[0.5, inf)" if row.clicks / row.views >= 0.5 else "[-inf, 0.5)")
        host = f"host={row.url[8:18]}"
        tags = {"[]": [" is missing"], '["a"]': ["=a"], "a|d": ["=a", "=d"]}
        tags = tags.get(row.tags, ["=a", "=b, c"])
        expected = dict.fromkeys(
            [
                f"user={row.user}",
                f"item={row.item}",
                ratio,
                f"city={row.city.lower()}",
                host,
                f"is_busy={str(row.views > 50).lower()}",
                f"exact={row.views}",
                f"position={row.position}",
                f"user_item has user={row.user}{CROSS_SIGN}item={row.item}",
            ],
            1,
        )
        for tag in tags:
            for name in (f"tags{tag}", f"three has {ratio}{CROSS_SIGN}{host}{CROSS_SIGN}tags{tag}"):
                expected[name] = len(tags) ** -0.5
        assert {name: actual.get(name) for name in expected} == pytest.approx(expected)
        assert len(actual) == len(expected) + 3
    sizes = dict(zip(SCHEMA["fields"], load_features(run).sizes - 2, strict=True))
    assert (sizes["user_item"], sizes["city"], sizes["tags"]) == (30, 2, 3)


def test_every_interface_scores_alike_without_the_code_or_the_position(run, tmp_path):
    frame = make_frame(20, 2).drop(columns=["y", "position"])
    expected = predict(run, frame)["probability"].to_numpy()
    frame.assign(position=3).to_csv(tmp_path / "a.csv", index=False)
    predict(run, tmp_path / "a.csv", tmp_path / "o.csv")
    signatures = tf.saved_model.load(str(run / "model")).signatures
    columns = frame.astype({"clicks": float, "views": float}).to_dict("list")

    def call_signature(name, columns):
        tensors = {key: tf.constant(np.array(values)) for key, values in columns.items()}
        return signatures[name](**tensors)["probability"]

    reply = answer(run / "model", {"inputs": columns})
    from_file = [float(row["probability"]) for row in read_csv(tmp_path / "o.csv")]
    for actual in (from_file, reply["outputs"], call_signature("serving_default", columns)):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    # Position 1 is clicked 73% of the time, and the average position 43%.
    assert 0.62 < expected.mean() < 0.82
    context = {
        key: values if key in ("item", "url") else values[:1] for key, values in columns.items()
    }
    repeated = {key: values * (20 // len(values)) for key, values in context.items()}
    np.testing.assert_allclose(
        call_signature("rank", context), call_signature("explain", repeated), atol=1e-5
    )


def test_composed_and_decomposed_spellings_score_alike(run):
    frame = make_frame(20, 2)
    model = load(run)
    other = frame.map(lambda x: unicodedata.normalize("NFD", x) if isinstance(x, str) else x)
    assert other["user"][0] != frame["user"][0]
    assert model.predict(other)["probability"].equals(model.predict(frame)["probability"])


def test_both_spellings_are_counted_as_one_token(tmp_path):
    frame = {"y": [0, 1] * 20, "a": ["é", "e\u0301"] + ["x"] * 38}
    preprocess({"label": "y", "fields": {"a": "categorical"}}, frame, tmp_path, frame)
    assert read_named_rows(tmp_path, "valid")[:2] == [{"a=é": 1}] * 2


def test_the_reference_defaults_to_the_most_frequent_token_or_the_median(tmp_path):
    frame = {"y": [0, 1] * 20, "a": list("uv") * 20, "p": list("xyyy") * 10, "n": [1, 5, 5, 9] * 10}
    field_types = {"p": "categorical", "n": "numeric"}
    fields = {
        name: {"type": field_type, "training_only": True}
        for name, field_type in field_types.items()
    }
    fit({"label": "y", "fields": fields | {"a": "categorical"}}, frame, tmp_path, frame, l2=0.02)
    info = json.loads((tmp_path / "model/assets.extra/ffm.json").read_text())
    assert info["references"] == {"p": "y", "n": 5} and info["input_names"] == {"a": "a"}


def test_a_change_to_derive_forces_a_cold_start_and_an_unchanged_one_does_not(deployment):
    code = "import tensorflow as tf\nf = lambda c: {'n': tf.map_fn(lambda x: x + '%s', c['user'])}"
    schema = yaml.safe_load((deployment.directory / "schema.yaml").read_text())
    schema["fields"] |= {
        "n": "categorical",
        "pair": {"cross": ["user", "item"]},
        "item": {"type": "categorical", "training_only": True},
    }
    text = yaml.safe_dump(schema | {"derive": "f.py:f"}, sort_keys=False)
    (deployment.directory / "schema.yaml").write_text(text)
    starts = []
    for day, suffix in ((4, "a"), (5, "a"), (6, "b")):
        (deployment.directory / "f.py").write_text(code % suffix)
        deployment.write(day)
        starts.append(deployment.retrain(day, waive=[] if day == 5 else ["loss"]).start)
    assert starts == ["cold", "warm", "cold"]


def test_a_derive_that_fails_on_a_cell_is_named(tmp_path):
    def parse(columns):
        return {"x": tf.strings.to_number(columns["a"])}

    schema = {"label": "y", "derive": parse, "fields": {"x": "numeric"}}
    with pytest.raises(FfmError, match=r"parse fails on these rows.*oops"):
        preprocess(schema, {"y": [0, 1] * 20, "a": ["1", "oops"] * 20}, tmp_path)
