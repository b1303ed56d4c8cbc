"""The hash-table lookup of tuples of indices."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ffm_model.export.onnx.graph import Tensor

_MAX_CODE = 2**63 - 1


def look_up_tuples(
    parts: Sequence[Tensor],
    sizes: Sequence[int],
    tuples: np.ndarray,
    values: npt.ArrayLike,
    default: int,
) -> Tensor:
    """Maps each combination of `parts` to the value of that row of `tuples`, or to `default`.

    Args:
        parts: int64 tensors that broadcast together.
        sizes: An exclusive upper bound on each part.
        tuples: Distinct keys, [entries, len(parts)].
    """
    codes = parts[0]
    keys = tuples[:, 0].astype(np.int64)
    code_count = int(sizes[0])
    for part, size, column in zip(parts[1:], sizes[1:], tuples.T[1:], strict=True):
        if code_count * int(size) > _MAX_CODE:  # Renumbering the prefixes prevents an overflow.
            prefixes, keys = np.unique(keys, return_inverse=True)
            codes = codes.look_up(prefixes, np.arange(len(prefixes)), len(prefixes))
            code_count = len(prefixes) + 1
        codes = codes * size + part
        keys = keys * size + column
        code_count *= int(size)
    return codes.look_up(keys, values, default)
