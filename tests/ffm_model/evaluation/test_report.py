import html.parser
import json
import re

import numpy as np

from ffm_model.config.features import CROSS_SEPARATOR
from pipelines import explain, fit
from tests.helpers import write_csv


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_escapes_names_and_tokens(tmp_path):
    markup = '</script><img src=x onerror="alert(1)">'
    schema = {"label": "y", "fields": {"<i>a</i>": "categorical", "<u>x</u>": "numeric"}}
    rows = [
        {"y": int(i % 2 == i % 3), "<i>a</i>": [markup, "b"][i % 2], "<u>x</u>": i % 3}
        for i in range(600)
    ]
    rows[0]["<u>x</u>"] = "bad"
    rows[1]["<i>a</i>"] = ""

    metrics = fit(schema, write_csv(tmp_path / "d.csv", rows), tmp_path / "run", l2=0.02)

    page = ParsedPage((tmp_path / "run/report.html").read_text())
    assert not page.links
    assert not page.tags & {"img", "i", "u"}
    for expected in (f"<i>a</i>={markup}", "Calibration", "Strength of each field pair", "[1, 2)"):
        assert expected in page.text
    assert metrics["fields"]["<u>x</u>"]["rejected"] == 1 / 600
    assert metrics["fields"]["<i>a</i>"]["train_missing"] == 1 / metrics["epochs"][0]["rows"]


def read_traces(source, trace_type):
    """Returns the first trace of each figure whose trace has that type."""
    calls = re.finditer(r'Plotly\.newPlot\(\s*"[^"]+",\s*', source)
    traces = [json.JSONDecoder().raw_decode(source, call.end())[0][0] for call in calls]
    return [trace for trace in traces if trace.get("type") == trace_type]


def test_the_report_opens_with_lift_and_importance_and_omits_dependent_pairs(tmp_path):
    rng = np.random.default_rng(0)
    cities, devices = rng.integers([[12], [2]], size=(2, 3000))
    prices = rng.random(3000)
    labels = rng.logistic(size=3000) < np.where(cities % 2 == devices, 2, -2) + prices
    rows = {"y": labels, "city": cities, "country": cities % 3, "device": devices, "price": prices}
    fields = dict.fromkeys(["city", "country", "device"], "categorical") | {"price": "numeric"}

    metrics = fit({"label": "y", "fields": fields}, rows, tmp_path, l2=0.02)

    source = (tmp_path / "report.html").read_text()
    assert source.index("rows with the highest predictions") < source.index("<h2>")
    lift, importance, price_bins = read_traces(source, "bar")
    assert lift["y"][0] > 0.8 > 0.3 > lift["y"][-1]
    names = importance["customdata"]
    assert importance["x"] == [metrics["fields"][name]["importance"] for name in names]
    assert importance["x"] == sorted(importance["x"], reverse=True)
    [heat_map] = read_traces(source, "heatmap")
    mapped_pairs = {
        frozenset(name.split(CROSS_SEPARATOR))
        for names, strengths in zip(heat_map["text"], heat_map["z"], strict=True)
        for name, strength in zip(names, strengths, strict=True)
        if strength is not None
    }
    listed_pairs = metrics["strongest"]["field_pairs"]
    assert mapped_pairs == {frozenset(pair["name"].split(CROSS_SEPARATOR)) for pair in listed_pairs}
    assert len(mapped_pairs) == 5
    assert {"city", "country"} not in mapped_pairs
    terms = explain(tmp_path, rows, rows=1)["rows"][0]["terms"]
    bin_names = " ".join([*price_bins["x"], *(term["name"] for term in terms)])
    assert "price in [" in bin_names
    assert not re.search(r"[1-9]\d{6}", bin_names)
