"""Missing and unseen (out-of-vocabulary) rates of each field, in training and in scoring.

*Coverage counts* are a flat list: the number of rows in which each field is missing, followed by
the number in which each is unseen, and by the number whose key each join lacks. An empty list
stands for no rows.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ffm_model.config.features import MISSING, RESERVED_FEATURE_COUNT, UNSEEN
from ffm_model.config.manifest import TRAIN, VALID, ModelInfo
from ffm_model.config.rows import Rows

# Each one's feature index within a field.
COVERAGE_FEATURES = {"missing": MISSING, "unseen": UNSEEN}
_SPLIT_NAMES = {TRAIN: "training", VALID: "validation"}
# A warning needs this many rows, and an increase over the baseline rate that exceeds both limits.
_MIN_ROW_COUNT = 20
_MIN_RATE_INCREASE = 0.1
_MIN_STANDARD_ERRORS = 4

_log = logging.getLogger(__name__)


class Baseline(NamedTuple):
    """A field's missing or unseen rate, and the split that it was measured on."""

    rate: float
    split_name: str


def count_coverage(rows: Rows, field_sizes: list[int]) -> list[int]:
    """Returns the coverage counts of `rows`."""
    offsets = np.cumsum([0, *field_sizes[:-1]], dtype=np.int32)
    if len(rows.counts):
        fields = np.repeat(np.tile(np.arange(len(offsets)), rows.num_rows), rows.counts.ravel())
        local_ids = rows.ids - offsets[fields]
        counts = [
            np.bincount(fields[local_ids == index], minlength=len(offsets))
            for index in COVERAGE_FEATURES.values()
        ]
    else:
        ids = rows.ids.reshape(rows.num_rows, -1)
        counts = [
            (ids == offsets + index).sum(axis=0, dtype=np.int32)
            for index in COVERAGE_FEATURES.values()
        ]
    return list(np.concatenate(counts).tolist())


def add_coverage_counts(parts: Iterable[list[int]]) -> list[int]:
    """Returns the sum of several coverage counts."""
    return list(map(sum, zip(*filter(None, parts), strict=True)))


def compute_row_rates(feature_counts: np.ndarray, row_count: int) -> dict[str, float]:
    """Returns the `missing` and `unseen` fractions of the rows, given a field's feature counts."""
    return {
        kind: float(feature_counts[index] / row_count) for kind, index in COVERAGE_FEATURES.items()
    }


def compute_missing_rate(feature_counts: np.ndarray) -> float:
    """Returns the missing fraction of a field's values, of which a row can have several."""
    return feature_counts[MISSING] / feature_counts.sum()


def compute_unseen_rate(feature_counts: np.ndarray, earlier_counts: np.ndarray | None) -> float:
    """Returns the unseen fraction of a field's values that are not missing.

    With `earlier_counts`, a feature whose count there is 0 is unseen too.
    """
    unseen_count = feature_counts[UNSEEN]
    if earlier_counts is not None:
        unseen_count += feature_counts[RESERVED_FEATURE_COUNT:][
            earlier_counts[RESERVED_FEATURE_COUNT:] == 0
        ].sum()
    return float(unseen_count) / int(feature_counts[UNSEEN:].sum())


def find_baseline(statistics: Mapping[str, float], kind: str) -> Baseline:
    """Returns the higher of a field's training and validation rate, `missing` or `unseen`."""
    split = max(_SPLIT_NAMES, key=lambda split: statistics[f"{split}_{kind}"])
    return Baseline(statistics[f"{split}_{kind}"], _SPLIT_NAMES[split])


def get_baseline_rate(info: ModelInfo, field: str, kind: str) -> float:
    """Returns the rate of a model's `find_baseline` for `field`."""
    return find_baseline(info.metrics["fields"][field], kind).rate


def get_unknown_key_counts(info: ModelInfo, counts: Sequence[int]) -> dict[str, int]:
    """Returns the number of rows whose key each join's table lacks, given coverage counts."""
    schema = info.data_schema
    names = [table.name for table in schema.tables if not table.aggregation]
    join_counts = counts[len(COVERAGE_FEATURES) * len(schema.fields) :]
    return dict(zip(names, map(int, join_counts), strict=False))


def report_coverage(info: ModelInfo, counts: list[int], row_count: int) -> list[dict[str, Any]]:
    """Logs a warning for each rate that is significantly above its baseline, and returns them."""
    for name, count in get_unknown_key_counts(info, counts).items():
        if count:
            _log.info("Join %r lacks the key of %s of the rows.", name, f"{count:,}")
    if row_count < _MIN_ROW_COUNT:
        return []
    anomalies = []
    keys = itertools.product(COVERAGE_FEATURES, info.data_schema.fields)
    for (kind, field), count in zip(keys, counts, strict=False):
        rate = count / row_count
        baseline, split_name = find_baseline(info.metrics["fields"][field], kind)
        standard_error = math.sqrt(baseline * (1 - baseline) / row_count)
        if rate > baseline + max(_MIN_RATE_INCREASE, _MIN_STANDARD_ERRORS * standard_error):
            anomalies.append({"field": field, "kind": kind, "share": rate, "usual": baseline})
            _log.warning(
                "%r is %s in %.0f%% of the rows, against %.0f%% in %s.",
                field, kind, 100 * rate, 100 * baseline, split_name,
            )  # fmt: skip
    return anomalies
