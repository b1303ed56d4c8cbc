import collections

import pytest

from pipelines import FfmError
from pipelines.readers.row_statistics import ImpressionTotals, RowStatistics


def make_statistics(row_count, rejected_lines=(), **fields):
    examples = [
        {"file": "a.csv", "line": line, "value": None, "text": "row"} for line in rejected_lines
    ]
    reasons = collections.Counter("no label" for _ in rejected_lines)
    return RowStatistics(row_count, reasons, examples, **fields)


def test_merging_sums_the_counts_and_keeps_the_earliest_examples():
    later = make_statistics(10, [12, 15], totals=ImpressionTotals(8, 2, 8, 8))
    earlier = make_statistics(10, [3, 7], totals=ImpressionTotals(8, 1, 8, 8))
    merged = RowStatistics.merge([later, earlier])
    counts = merged.get_row_counts(sampled_out=5)
    assert (counts.read, counts.used, counts.rejected) == (20, 11, 4)
    assert merged.totals == ImpressionTotals(16, 3, 16, 16)
    assert [example["line"] for example in merged.examples] == [3, 7, 12]


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        (make_statistics(0), "The training files hold no rows"),
        (make_statistics(1, [2]), r"None of the 1 rows(?s:.*)a\.csv line 2"),
        (make_statistics(10, [2, 3]), r"2 of the 10 rows.*max_rejected_share of 0\.1"),
        (make_statistics(10, negatives={("a.csv", 0), ("a.csv", -1)}), "both 0 and -1"),
    ],
)
def test_unusable_input_fails_the_check(statistics, message):
    with pytest.raises(FfmError, match=message):
        statistics.check_usable("training", 0.1)


def test_the_limit_is_inclusive_and_files_may_encode_negatives_differently():
    make_statistics(10, [2], negatives={("a.csv", 0), ("b.csv", -1)}).check_usable("training", 0.1)
