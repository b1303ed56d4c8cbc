"""Chooses keys by forward selection, on the residuals of the base model."""

import heapq
import itertools
from collections.abc import Sequence

import numpy as np

from ffm_model.models.trees import KEY_WIDTH
from ffm_model.training.boosting.key_tables import FoldedRows, Key
from ffm_model.training.deadline import Deadline

_MAX_SELECTED_KEYS = 20
# This many of the largest fields are always keys: their counts say how far to trust the base model.
_SINGLE_FIELD_KEYS = 6
# Rows are grouped by their quantized count and rate, each divided by this.
_GROUP_WIDTH = 16
_GROUP_COUNT = 256
# The L2 term on a group's Newton step, in units of a row's hessian.
_GROUP_L2 = 10.0
# The fraction of a chosen key's Newton step that is taken before the next key is chosen.
_STEP_FRACTION = 0.5


def select_keys(
    rows: FoldedRows, fields: Sequence[int], derivatives: np.ndarray, deadline: Deadline
) -> list[Key]:
    """Returns combinations of `fields`, which are in decreasing size. The most useful is first.

    The candidates are the fields, their pairs, and each chosen key with one more field. Gains
    mostly fall as keys are chosen, so only the leading candidate is measured again (lazy greedy).

    Args:
        derivatives: The weighted gradient and hessian of each row's loss, [2, rows].
    """
    gradients, hessians = derivatives.copy()
    groups_by_key: dict[Key, np.ndarray] = {}
    queue: list[tuple[float, Key]] = []

    def add_candidate(key: Key) -> None:
        if key not in groups_by_key and len(key) <= KEY_WIDTH:
            deadline.check()
            counts, rates = (rows.compute_statistics(key) // _GROUP_WIDTH).T
            groups_by_key[key] = counts * _GROUP_WIDTH + rates
            gain, _ = _take_newton_step(groups_by_key[key], gradients, hessians)
            heapq.heappush(queue, (-gain, key))

    for width in (1, 2):
        for key in itertools.combinations(sorted(fields), width):
            add_candidate(key)
    chosen: list[Key] = []
    while queue and len(chosen) < _MAX_SELECTED_KEYS:
        _, key = heapq.heappop(queue)
        gain, steps = _take_newton_step(groups_by_key[key], gradients, hessians)
        if queue and gain < -queue[0][0]:
            heapq.heappush(queue, (-gain, key))
            continue
        if gain <= 0:
            break
        chosen.append(key)
        gradients += _STEP_FRACTION * hessians * steps[groups_by_key[key]]
        for field in fields:
            add_candidate(tuple(sorted({*key, field})))
    return chosen + [(field,) for field in fields[:_SINGLE_FIELD_KEYS] if (field,) not in chosen]


def _take_newton_step(
    groups: np.ndarray, gradients: np.ndarray, hessians: np.ndarray
) -> tuple[float, np.ndarray]:
    """Returns the gain of a Newton step for each group, less that of noise, and the steps."""
    groups = groups.astype(np.intp)
    gradient_sums, hessian_sums, variances = (
        np.bincount(groups, values, _GROUP_COUNT) for values in (gradients, hessians, gradients**2)
    )
    denominators = hessian_sums + _GROUP_L2
    gain = np.sum((gradient_sums**2 - variances) / denominators) / 2
    return float(gain), -gradient_sums / denominators
