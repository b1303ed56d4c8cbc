import numpy as np
import pytest

from ffm_model.export.onnx.lookup import look_up_tuples
from tests.ffm_model.export.onnx.helpers import compile_graph


@pytest.mark.parametrize("size", [10, 2**32])
def test_tuples_stay_distinct_when_their_codes_would_overflow(tmp_path, size):
    tuples = np.array([[1, 2, 3], [2, 2, 3], [0, 0, 0]])

    def build(a, b, c):
        return look_up_tuples([a, b, c], [size] * 3, tuples, [10, 20, 30], -1)

    look_up = compile_graph(tmp_path, build, a=np.int64, b=np.int64, c=np.int64)

    actual = look_up(a=[2, 1, 0, 3, 1], b=[2, 2, 0, 2, 2], c=[3, 3, 0, 3, 0])
    assert actual.tolist() == [20, 10, 30, -1, -1]
