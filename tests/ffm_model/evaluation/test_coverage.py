from types import SimpleNamespace

import numpy as np
import pytest

from ffm_model.config.rows import make_rows
from ffm_model.evaluation.coverage import (
    add_coverage_counts,
    compute_missing_rate,
    compute_row_rates,
    compute_unseen_rate,
    count_coverage,
    report_coverage,
)


@pytest.mark.parametrize(
    "arrays",
    [{"ids": [0, 4, 0, 3, 2, 4]}, {"ids": [0, 4, 5, 0, 3, 2, 4], "counts": [1, 2] + [1] * 4}],
)
def test_counts_list_every_fields_missing_rows_and_then_its_unseen_rows(arrays):
    rows = make_rows(2, labels=np.zeros(3), weights=np.ones(3), **arrays)
    counts = count_coverage(rows, [3, 3])
    assert counts == [2, 1, 0, 2]
    assert add_coverage_counts([counts, [], counts]) == [4, 2, 0, 4]


def test_rates_are_fractions_of_rows_or_of_values():
    feature_counts = np.array([2, 1, 4, 3])  # Missing, unseen and two tokens.
    assert compute_row_rates(feature_counts, 5) == {"missing": 0.4, "unseen": 0.2}
    assert compute_missing_rate(feature_counts) == 0.2
    assert compute_unseen_rate(feature_counts, None) == 1 / 8
    assert compute_unseen_rate(feature_counts, earlier_counts=np.array([0, 0, 9, 0])) == 4 / 8


@pytest.mark.parametrize(
    ("valid_rate", "expected"), [(0.3, "30% in validation"), (0, "5% in training")]
)
def test_a_warning_names_the_split_of_its_baseline(caplog, valid_rate, expected):
    rates = {
        "train_missing": 0,
        "valid_missing": 0,
        "train_unseen": 0.05,
        "valid_unseen": valid_rate,
    }
    info = SimpleNamespace(
        data_schema=SimpleNamespace(fields=["a"], tables=[]), metrics={"fields": {"a": rates}}
    )
    report_coverage(info, [0, 90], 100)
    assert caplog.messages == [f"'a' is unseen in 90% of the rows, against {expected}."]
