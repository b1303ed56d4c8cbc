"""Data and slow, obvious references that the tests share."""

import csv
import itertools
import json
import math
import subprocess
import sys

import numpy as np
import tensorflow as tf

from ffm_model.config.rows import make_rows
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.decoding.decode import DecodeOptions
from ffm_model.decoding.tokens import normalize_cells
from ffm_model.inference.predictor import Predictor
from ffm_model.models.families.base import create_family
from ffm_model.models.tasks.binary import Binary
from ffm_model.models.weights import make_factorization_weights
from ffm_model.serving.engine import Engine
from ffm_model.serving.protocol import write_reply
from ffm_model.storage.records import read_features, read_manifest
from pipelines import read_records
from pipelines.readers import splitting
from pipelines.readers.listing import match_files
from pipelines.readers.read import read_span
from pipelines.readers.sources.catalog import open_sources

MIXED_SCHEMA = {
    "label": "click",
    "time": "when",
    "fields": {
        "user": "categorical",
        "age": {"type": "numeric", "edges": [0, 10, 20, 30, 100]},
        "genres": {"type": "categorical", "separator": "|", "candidate": True},
        "price": {"type": "numeric", "encoding": "value", "candidate": True},
        "item id": {"type": "categorical", "hash_buckets": 16, "candidate": True},
        "slot": {"type": "numeric", "encoding": "token"},
        "年收入": "numeric",
        "hour": "hour",
        "words": {"type": "categorical", "separator": " ", "weighted": True},
    },
}


def make_mixed_rows(count, seed, with_edge_cases=False):
    """Rows for MIXED_SCHEMA. Edge cases are unseen tokens, missing values, outliers, bin edges."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        user, item, income = rng.integers(12), rng.integers(30), rng.lognormal(10)
        genres = rng.choice(["Comedy", "Drama", "Action", "<b>Noir</b>"], rng.integers(4))
        logit = (user % 2 - 0.5) * (3 * ("Drama" in genres) - 1) + (income > 22_000) - 0.5
        row = {
            "click": int(rng.random() < 1 / (1 + math.exp(-2 * logit))),
            "when": f"2026-03-{rng.integers(1, 29):02}T{rng.integers(24):02}:30:00",
            "user": f"u{user}",
            "age": int(rng.integers(5, 70)),
            "genres": "|".join(genres),
            "price": round(rng.exponential(10), 2),
            "item id": item,
            "slot": [1e-7, 2e-7, 1234567, 1234568][rng.integers(4)],
            "年收入": round(income),
            "words": " ".join(f"w{rng.integers(9)}:{rng.random():.2f}" for _ in range(item % 3)),
        }
        if with_edge_cases:
            edge_cases = {
                "user": ["stranger", " u1\u00a0", ""],
                "age": [0, 10, 20, 30, 100, -1, "inf", ""],
                "genres": ["Western|Opera|Drama", "Drama|Drama", " | ", "Comedy |"],
                "price": [1e30, -1e30, ""],
                "slot": [5, ""],
                "when": ["", "2026-03-01T23:30:00-05:00"],
                "words": ["new:1e9 w1:-2 w1:1"],
            }
            row |= {k: v[rng.integers(len(v))] for k, v in edge_cases.items() if rng.random() < 0.3}
        rows.append(row)
    return rows


def write_csv(path, rows, **options):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path, **options):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, **options))


def make_raw_tensors(schema, rows):
    """The inputs of a serving signature, for rows as a CSV file would hold them."""
    schema = Schema.load(schema)
    return {
        name: tf.constant([float(str(row[column]) or "nan") for row in rows], tf.float64)
        if column in schema.numeric_columns
        else tf.constant([str(row[column]) for row in rows], tf.string)
        for column, name in schema.input_names.items()
    }


def read_blocks(path, schema, labelled=True):
    """Reads files as the pipeline does, split into spans, but without Beam."""
    request = DecodeOptions(
        Schema.load(schema), Binary().read_labels if labelled else None, reads_time=True
    )
    for source in open_sources(match_files(path), request.schema.input, request.selection):
        for span in splitting.align_spans(
            source, [splitting.scan_span(source, span) for span in splitting.split_file(source)]
        ):
            yield from read_span((0, (source, span)), request)


def read_rows(path, schema, labelled=True):
    """Returns the usable rows as (label, cells..., numbers...), and the rejected rows."""
    rows, rejects = [], []
    for read in read_blocks(path, schema, labelled):
        block = read.decoded.block
        cells = [
            normalize_cells(c).take(i).to_pylist()
            for c, i in zip(block.cells, block.codes, strict=True)
        ]
        numbers = [
            [None if math.isnan(x) else x for x in column] for column in block.numbers.tolist()
        ]
        rows += zip(block.labels.tolist(), *cells, *numbers, strict=True)
        rejects += read.get_rejected_rows()
    return rows, rejects


def load_features(run):
    return read_features(str(run), read_manifest(str(run)))


def read_record_rows(run, split="train"):
    """Each stored row as a list of (field, id, value)."""
    return [
        list(zip(*row, strict=True))
        for batch in read_records(run, split)
        for row in zip(*(batch[key].to_list() for key in ("fields", "ids", "values")), strict=True)
    ]


def read_named_rows(run, split="train"):
    """Each stored row as a dict from feature name to value."""
    features = load_features(run)
    return [
        {features.get_feature_name(i): x for _, i, x in row} for row in read_record_rows(run, split)
    ]


def compute_naive_logit(weights, row, num_fields, use_own_slot=False):
    """The model's formula, pair by pair, for a row of (field, id, value)."""
    latent = np.asarray(weights["latent"], np.float64)
    logit = float(weights["bias"]) + sum(float(weights["linear"][i]) * x for _, i, x in row)
    for (f, i, x), (g, j, y) in itertools.combinations(row if latent.shape[1] else [], 2):
        left, right = (0, 0) if latent.shape[1] == 1 else (f, g) if use_own_slot else (g, f)
        logit += latent[i, left] @ latent[j, right] * x * y / num_fields
    return logit


def create_family_for(weights, sizes, pairs=None):
    """The family that has weights of this shape."""
    _, slots, k = weights["latent"].shape
    kind = "linear" if not slots else "ffm" if slots == len(sizes) else "fm"
    schema = Schema.load({"label": "y", "fields": {f"f{n}": "numeric" for n in range(len(sizes))}})
    return create_family(schema, sizes, Settings(model=kind, k=k), pairs)


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array)


def make_random_problem(num_fields, k, slots, shape, num_rows=6, size=5, seed=0):
    """Returns random weights, rows as lists of (field, id, value), and the same as Rows.

    `shape` is "plain", "values" (one feature a field) or "multi".
    """
    rng = np.random.default_rng(seed)
    features = num_fields * size
    weights = make_factorization_weights(
        *(rng.normal(0, 0.4, s).astype(np.float32) for s in ((), features, (features, slots, k)))
    )
    counts = np.ones((num_rows, num_fields), int)
    if shape == "multi":
        counts[:, ::2] = rng.integers(1, 4, counts[:, ::2].shape)
    lists = [
        [
            (
                f,
                f * size + i,
                1.0 if shape == "plain" or f % 3 == 1 else float(np.float32(rng.normal())),
            )
            for f, count in enumerate(row)
            for i in rng.choice(size, count, replace=False)
        ]
        for row in counts
    ]
    _, ids, values = zip(*itertools.chain(*lists), strict=True)
    rows = make_rows(
        num_fields,
        ids=ids,
        values=values if shape != "plain" else (),
        counts=counts if shape == "multi" else (),
        labels=rng.choice([0, 1, 0.25], num_rows),
        weights=rng.uniform(0.5, 2, num_rows),
    )
    return weights, lists, rows


def answer(directory, request):
    """The server's reply to one request, without a server."""
    engine = Engine(Predictor(str(directory)))
    call = engine.protocol.parse(json.dumps(request).encode())
    [outputs] = engine.run_calls([call])
    return json.loads(write_reply(call.by_row, outputs))


def call(directory, *command):
    return subprocess.check_output(list(map(str, command)), cwd=directory, text=True)


def install(directory, requirement):
    """Makes an environment that holds only `requirement` and what it needs."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    call(directory, *uv, "venv", "--python", sys.executable, "env")
    call(directory, *uv, "pip", "install", "--python", "env/bin/python", requirement)
    return directory / "env/bin"
