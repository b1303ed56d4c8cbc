import re

import numpy as np
import pandas as pd
import pytest
import yaml

from ffm_model.config.schema import Schema
from pipelines import FfmError, init
from tests.helpers import read_rows


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    n = 6000
    shop = rng.permutation(200)[rng.zipf(1.2, n) % 200]
    clicked = rng.random(n) < np.where(rng.permutation(200)[shop] % 2, 0.6, 0.2)
    return pd.DataFrame(
        {
            "row": np.arange(n),
            "when": pd.to_datetime(1.7e9 + np.arange(n) * 600, unit="s"),
            "userId": rng.integers(1, 30, n),
            "shop": shop * 17,
            "age": rng.normal(40, 9, n).round(),
            "price: €": rng.lognormal(size=n),
            "city": rng.choice(["New York", "San Jose", "Nice", "NA"], n),
            "tags": ["|".join(rng.choice(list("abcdef"), rng.integers(1, 4))) for _ in range(n)],
            "paid": clicked * rng.uniform(1, 9, n),
            "same": "x",
            "Clicked": np.where(clicked, "yes", "no"),
        }
    )


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_draft_infers_each_column_and_reads_every_row(frame, tmp_path, suffix):
    path = tmp_path / f"d.{suffix}"
    getattr(frame.sort_values("Clicked"), f"to_{suffix}")(path, index=False)
    draft = init(path, "clicked")
    assert yaml.load(draft, yaml.BaseLoader) == {
        "label": {"column": "Clicked", "positive": ["yes"], "negative": ["no"]},
        "time": {"column": "when"},
        "fields": {
            **dict.fromkeys(["userId", "shop", "city"], "categorical"),
            **dict.fromkeys(["age", "price: €"], "numeric"),
            "tags": {"type": "categorical", "separator": "|"},
            "when_hour": "hour",
            "when_weekday": "weekday",
        },
    }
    assert "# row: categorical  # left out: unique in every row" in draft
    assert "# paid: numeric  # left out: it gives away the label" in draft
    rows, rejects = read_rows(path, Schema.from_yaml(draft.encode(), ""))
    assert (len(rows), rejects) == (6000, [])


def test_a_file_with_no_header_is_drafted_by_column_number(tmp_path):
    (tmp_path / "d").write_text("title\n" + "39, a, <=50K\n50, b, <=50K.\n39, b, >50K\n" * 9)
    with pytest.raises(FfmError, match="column's number"):
        init(tmp_path / "d", "income")
    schema = Schema.from_yaml(init(tmp_path / "d", "3").encode(), "")
    assert (schema.label.positive, schema.label.negative) == ((">50K",), ("<=50K", "<=50K."))
    rows, rejects = read_rows(tmp_path / "d", schema)
    assert (len(rows), rejects) == (27, [])


def test_a_label_with_many_classes_is_rejected(frame, tmp_path):
    frame.to_csv(tmp_path / "d.csv")
    with pytest.raises(FfmError, match="must have two classes, but it has 3"):
        init(tmp_path / "d.csv", "city")


def test_a_draft_names_every_column_and_reads_labels_codes_lists_and_times(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "y": rng.choice([1, 0, None], 400, p=[0.8, 0.17, 0.03]),
            "C1": rng.choice([1001, 1005, 1010], 400),
            "tags": rng.choice(["['red', 'blue']", "[]"], 400),
            "user": [{"os": name} for name in rng.choice(["a", "b"], 400)],
            "blob": [bytes([255, n % 3]) for n in range(400)],
            "when": [f"3/{n % 28 + 1}/2026 1:{n % 60:02}" for n in range(400)],
            "either": [f"3/{n % 9 + 1}/2026" for n in range(400)],
            "event_ts": 1773360000000000 + np.arange(400) * 10**9,
        }
    )
    text = init(table, "y")
    draft = yaml.safe_load(text)
    assert draft["label"] == "y" and draft["time"]["format"] == "%m/%d/%Y %H:%M"
    assert draft["fields"] == {
        "C1": "categorical",
        "tags": {"type": "categorical", "separator": "|", "brackets": True},
        "user.os": "categorical",
        "when_hour": "hour",
        "when_weekday": "weekday",
    }
    for name, reason in (("blob", "bytes"), ("either", "but is it"), ("event_ts", "a time")):
        assert re.search(f"# {name}: .*{reason}", text)


def test_clicks_out_of_impressions_are_recognized():
    table = {"a": list("uv") * 30, "views": [10, 50, 80] * 20, "clicks": [0, 4, 9, 2] * 15}
    draft = yaml.safe_load(init(table, "clicks"))
    assert draft["label"] == {"column": "clicks", "impressions": "views"}
    assert list(draft["fields"]) == ["a"]


@pytest.mark.parametrize(
    ("make_label", "expected"),
    [
        (lambda frame: frame.paid * frame["price: €"], "tweedie"),
        (lambda frame: frame["price: €"] - 1, "regression"),
        (lambda frame: frame.age + 0.5, "regression"),
    ],
)
def test_only_a_non_negative_skewed_label_is_drafted_as_tweedie(frame, make_label, expected):
    draft = init(frame[["city"]].assign(amount=make_label(frame)), "amount")
    assert yaml.safe_load(draft)["task"] == expected
