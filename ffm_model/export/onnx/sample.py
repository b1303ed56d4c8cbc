"""Generates raw rows from a model's own features, on which to verify its export."""

import datetime
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_model.config.features import MISSING, RESERVED_FEATURE_COUNT, UNSEEN, Features
from ffm_model.config.fields import Categorical, Cross, Numeric
from ffm_model.config.schema import Schema
from ffm_model.config.tables import KEY_COLUMN, Table
from ffm_model.config.time_format import EPOCH_UNITS
from ffm_model.export.onnx.tables import split_keys

_UNSEEN_TOKEN = "an unseen token"
_UNSEEN_NUMBER = -987654.321
_MAX_LIST_LENGTH = 4
# The fraction of tokens that have each of the spellings which normalization changes.
_RESPELLED_FRACTION = 0.03
_EPOCH_RANGE = (1_500_000_000, 1_900_000_000)


def generate_rows(features: Features, tables: Mapping[Table, pa.Table], row_count: int) -> pa.Table:
    """Returns repeatable rows that have the signature's columns and types.

    They include frequent, rare, unseen and missing tokens, both sides of bin edges, the
    combinations of each cross, and the keys of each table.
    """
    schema = features.schema
    rng = np.random.default_rng(0)
    columns: dict[str, np.ndarray] = {}
    for name, indices in _draw_feature_indices(features, row_count, rng).items():
        field = schema.fields[name]
        if isinstance(field, Categorical):
            columns[schema.get_column(name)] = _make_cells(features, name, field, indices, rng)
        elif isinstance(field, Numeric):
            columns[schema.get_column(name)] = _make_numbers(features, name, field, indices, rng)
    if schema.calendar_column:
        columns[schema.calendar_column] = _draw_times(schema, row_count, rng)
    for table, rows in tables.items():
        for name in table.key:
            columns.setdefault(name, rng.choice(np.array(["", _UNSEEN_TOKEN], object), row_count))
        if len(rows) and schema.calendar_column not in table.key:
            indices = rng.choice(row_count, row_count // 2)
            keys = rows[KEY_COLUMN].take(rng.choice(len(rows), len(indices))).combine_chunks()
            for name, tokens in zip(table.key, split_keys(keys, len(table.key)), strict=True):
                columns[name][indices] = tokens.to_pylist()
    return pa.table({name: columns[name] for name in schema.input_names})


def _draw_indices(size: int, shape: Any, rng: np.random.Generator) -> np.ndarray:
    """Draws log-uniform indices below `size`, since vocabularies start with frequent tokens."""
    return np.exp(rng.uniform(0, np.log(size + 1), shape)).astype(int) - 1


def _draw_feature_indices(
    features: Features, row_count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    fields = features.schema.fields
    indices = {
        name: _draw_indices(size, row_count, rng)
        for name, size in zip(fields, features.sizes, strict=True)
    }
    for name, field in fields.items():
        if isinstance(field, Cross) and len(features.fields[name].tokens):
            tuples = features.fields[name].get_part_indices(len(field.cross))
            rows = rng.choice(row_count, row_count // 4)
            drawn_tuples = tuples[_draw_indices(len(tuples), len(rows), rng)]
            for part_name, part_indices in zip(field.cross, drawn_tuples.T, strict=True):
                indices[part_name][rows] = part_indices
    return indices


def _make_cells(
    features: Features, name: str, field: Categorical, indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns cells whose first token has each of the feature `indices`."""
    analysis = features.fields[name]

    def make_value(index: int) -> str:
        if index == MISSING:
            return ""
        token = _UNSEEN_TOKEN.replace(field.separator or " ", "")
        if index != UNSEEN:
            token = _respell_token(analysis.tokens[index - RESERVED_FEATURE_COUNT].as_py(), rng)
        return f"{token}:{rng.exponential(analysis.scale):.6g}" if field.weighted else token

    def make_cell(index: int) -> str:
        if not field.separator or index == MISSING:
            return make_value(index)
        size = RESERVED_FEATURE_COUNT + len(analysis.tokens)
        other_indices = _draw_indices(size, rng.integers(_MAX_LIST_LENGTH), rng)
        values = list(map(make_value, [index, *other_indices]))
        if field.brackets and rng.random() < 0.5:
            return repr(values)
        return field.separator.join(values)

    return np.array(list(map(make_cell, indices)), object)


def _respell_token(token: str, rng: np.random.Generator) -> str:
    spellings = (
        f" {token}\N{NO-BREAK SPACE}",
        f"{token}.0",
        token.upper(),
        unicodedata.normalize("NFD", token),
    )
    index = int(rng.random() / _RESPELLED_FRACTION)
    return spellings[index] if index < len(spellings) else token


def _make_numbers(
    features: Features, name: str, field: Numeric, indices: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Returns numbers that have the feature `indices`."""
    analysis = features.fields[name]
    if field.encoding == "value":
        numbers = rng.normal(analysis.center, 2 * analysis.scale, len(indices))
    elif field.encoding == "token":
        reserved = [_UNSEEN_NUMBER] * RESERVED_FEATURE_COUNT
        numbers = np.append(reserved, analysis.tokens.to_numpy())[indices]
    else:
        bounds = np.array([-np.inf, *analysis.edges, np.inf])
        bins = np.maximum(indices - RESERVED_FEATURE_COUNT, 0)
        below_upper_edges = np.nextafter(bounds[bins + 1], -np.inf)
        numbers = np.where(rng.random(len(bins)) < 0.5, bounds[bins], below_upper_edges)
    return np.where(indices == MISSING, np.nan, numbers)


def _draw_times(schema: Schema, row_count: int, rng: np.random.Generator) -> np.ndarray:
    assert schema.time
    time_format = schema.time.format or ""
    seconds = rng.integers(*_EPOCH_RANGE, row_count)
    numbers = seconds * float(EPOCH_UNITS.get(time_format, 1))
    if schema.time.column in schema.numeric_columns:
        return np.where(rng.random(row_count) < 0.1, np.nan, numbers)
    cells = []
    for timestamp, number in zip(seconds, numbers, strict=True):
        zone = datetime.timezone(datetime.timedelta(minutes=30 * int(rng.integers(-20, 20))))
        time = datetime.datetime.fromtimestamp(timestamp, zone)
        formatted = time.strftime(time_format) if "%" in time_format else f"{number:.0f}"
        cells.append(rng.choice([formatted, time.isoformat(), ""], p=[0.6, 0.3, 0.1]).item())
    return np.array(cells, object)
