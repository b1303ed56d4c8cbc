import pytest

from ffm_model.config.features import format_bin_names


@pytest.mark.parametrize(
    ("edges", "expected"),
    [
        ([0.10000000149011612, 3.14159265], ["0.1", "3.142"]),
        ([-1.23456789e-7, 0.0], ["-1.235e-07", "0"]),
        ([199.99, 98765.4321, 1700000001.0], ["199.99", "98765", "1700000001"]),
        ([40.7127753, 40.7128012, 41.123456], ["40.71278", "40.7128", "41.12346"]),
        ([1.0, 1.0000000000000002], ["1", "1.0000000000000002"]),
    ],
)
def test_bin_edges_are_rounded_as_far_as_they_stay_distinct(edges, expected):
    assert format_bin_names(edges) == [
        f"[{low}, {high})"
        for low, high in zip(["-inf", *expected], [*expected, "inf"], strict=True)
    ]
