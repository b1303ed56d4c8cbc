"""Each example schema, unchanged, goes through training, retraining, serving and explaining."""

import asyncio
import datetime
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import yaml

from pipelines import explain, fit, make_app, predict, retrain

SCHEMA_PATHS = sorted((Path(__file__).parents[2] / "schemas/examples").glob("*.yaml"))
SETTINGS = {"k": 1, "l2": 0.02, "epochs": 2, "smooth": False}
DATE = datetime.date(2027, 1, 4)
ROW_COUNT = 1500
SCORED_ROW_COUNT = 5


def expand_shorthand(value, key):
    return value if isinstance(value, dict) else {key: value}


def generate_rows(schema):
    """Returns one day's rows, in which every field's column predicts the label."""
    rng = np.random.default_rng(0)
    label = expand_shorthand(schema["label"], "column")
    is_positive = rng.random(ROW_COUNT) < 0.4
    positives = rng.choice(label.get("positive", [1]), ROW_COUNT)
    negatives = rng.choice(label.get("negative", [0]), ROW_COUNT)
    rows = pd.DataFrame({label["column"]: np.where(is_positive, positives, negatives)})
    for name, settings in schema["fields"].items():
        field = expand_shorthand(settings, "type")
        values = rng.integers(6, size=ROW_COUNT) + is_positive
        if field["type"] == "numeric":
            rows[name] = values
        elif separator := field.get("separator"):
            rows[name] = [f"v{value}{separator}v{value // 2}" for value in values]
        elif field["type"] == "categorical":
            rows[name] = [f"v{value}" for value in values]
    if "time" in schema:
        time = expand_shorthand(schema["time"], "column")
        times = pd.date_range(DATE, periods=ROW_COUNT, freq="50s", unit="s")
        if "format" in time:
            rows[time["column"]] = times.strftime(time["format"])
        else:
            rows[time["column"]] = times.astype("int64")
    return rows


async def request_scores(model, instances):
    transport = httpx.ASGITransport(make_app(model, "example"))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        response = await client.post("/v1/models/example:predict", json={"instances": instances})
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


@pytest.mark.parametrize("schema_path", SCHEMA_PATHS, ids=lambda path: path.stem)
def test_an_example_schema_is_fitted_retrained_served_and_explained(schema_path, tmp_path):
    schema = yaml.safe_load(schema_path.read_text())
    rows = generate_rows(schema)
    data_path = tmp_path / f"{DATE}.csv"
    headerless_columns = schema.get("input", {}).get("columns")
    rows.to_csv(data_path, columns=headerless_columns, header=not headerless_columns, index=False)

    metrics = fit(schema_path, data_path, tmp_path / "run", **SETTINGS)
    assert metrics["rows"]["used"] == ROW_COUNT
    assert metrics["best"]["valid_auc"] > 0.6

    config = {
        "schema": str(schema_path),
        "data": str(tmp_path / "{date}.csv"),
        "store": str(tmp_path / "store"),
        "window_days": 1,
        "settings": SETTINGS,
    }
    assert retrain(config, DATE).version == 1

    label_column = expand_shorthand(schema["label"], "column")["column"]
    inputs = rows[:SCORED_ROW_COUNT].drop(columns=label_column)
    for model in (tmp_path / "run", tmp_path / "store"):
        expected = predict(model, inputs).probability.tolist()
        served = asyncio.run(request_scores(model, inputs.to_dict("records")))
        assert served == pytest.approx(expected, abs=1e-5)
        explained = explain(model, data_path, rows=SCORED_ROW_COUNT)["rows"]
        assert [row["probability"] for row in explained] == pytest.approx(expected, abs=1e-5)
