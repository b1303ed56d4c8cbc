import json

import numpy as np

from pipelines import explain, fit


def test_the_report_ranks_and_flags_fields_and_skips_pairs_of_redundant_fields(tmp_path):
    rng = np.random.default_rng(0)
    user, item = rng.integers(30, size=(2, 6000))
    probabilities = np.where(user % 2 == item % 2, 0.6, 0.2) + 0.3 * (user % 3 == 0)
    rows = {"user": user, "city": user % 3, "item": item, "id": np.arange(6000)}
    schema = {"label": "y", "fields": dict.fromkeys(rows, "categorical")}
    run = tmp_path / "spring"
    fit(schema, rows | {"y": rng.random(6000) < probabilities}, run, k=8, l2=0.02)

    pairs = [set(pair["name"].split()[::2]) for pair in explain(run)["field_pairs"]]
    assert pairs[0] == {"user", "item"}
    assert {"user", "city"} not in pairs
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["fields"]["user"]["importance"] > 0.5
    assert metrics["fields"]["id"]["importance"] < 0.05
    report = (run / "report.html").read_text()
    assert "Training report: spring" in report
    assert f"{metrics['base_loss']:.5f}" in report
    assert "<td>learning_rate</td>" in report
    assert report.count("<td>⚠ unseen in 100% of the training rows") == 1
