import numpy as np
import pytest

from ffm_model.kernel.table import TableLayout, pack_table, unpack_table
from tests.helpers import make_random_problem


@pytest.mark.parametrize(("slot_count", "k"), [(5, 3), (5, 9), (1, 4), (1, 17), (0, 2)])
def test_unpack_inverts_pack(slot_count, k):
    weights, _, _ = make_random_problem(5, k, slot_count, "plain")
    shape = TableLayout.from_sizes(5, slot_count, k)
    unpacked = unpack_table(shape, pack_table(shape, **weights))
    for actual, expected in zip(unpacked, weights.values(), strict=True):
        np.testing.assert_array_equal(actual, expected)
