"""Chooses bin edges and scales from a sample of one numeric column."""

import numpy as np

_MAX_CANDIDATE_SPLITS = 256
_MIN_ROWS_PER_BIN = 5
_INITIAL_BIN_PENALTY = 5.0  # In nats, summed over the sample.
_PENALTY_GROWTH = 1.3
_BINS_PER_QUANTILE_BIN = 5
_SCALE_QUANTILE = 0.95


def compute_quantile_edges(values: np.ndarray, num_bins: int) -> np.ndarray:
    """Returns the edges of at most `num_bins` equal-frequency bins."""
    if not len(values):
        return values
    sorted_values = np.sort(values)
    minimum = sorted_values[0]
    edges = np.unique(sorted_values[np.arange(1, num_bins) * len(values) // num_bins])
    # A column dominated by its minimum, such as zero, still gets a bin above that value.
    next_value = sorted_values[sorted_values > minimum][:1] if minimum in edges else []
    return np.union1d(edges[edges > minimum], next_value)


def compute_supervised_edges(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray, num_bins: int
) -> np.ndarray:
    """Returns the edges of at most `num_bins` bins, by supervised discretization.

    A fifth of the edges are quantiles: a column may matter only in interaction with another, and
    the labels alone would then leave it in one bin.
    """
    quantiles = compute_quantile_edges(values, max(1, num_bins // _BINS_PER_QUANTILE_BIN))
    return np.union1d(
        quantiles, compute_min_entropy_edges(values, labels, weights, num_bins - len(quantiles))
    )


def compute_min_entropy_edges(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray, num_bins: int
) -> np.ndarray:
    """Returns the edges that minimize the labels' total entropy plus a penalty for each bin.

    The search is exact over the candidate splits. A greedy tree would miss a narrow range that
    differs from both its neighbors. The penalty grows until there are at most `num_bins` bins.
    """
    distinct_values, value_indices = np.unique(values, return_inverse=True)
    if len(distinct_values) < 2 or not weights.any():
        return distinct_values[:0]
    weights = weights / weights.mean()
    # [3, distinct values + 1]: the rows, positives and negatives below each value.
    prefix_sums = np.array(
        [
            np.concatenate([[0], np.cumsum(np.bincount(value_indices, row_weights))])
            for row_weights in (None, weights * labels, weights * (1 - labels))
        ]
    )
    splits = _choose_candidate_splits(prefix_sums[0])
    # Each is [end, start]: the bin from split `start` to split `end`.
    row_counts, positives, negatives = prefix_sums[:, splits, None] - prefix_sums[:, None, splits]
    entropies = _x_log_x(positives + negatives) - _x_log_x(positives) - _x_log_x(negatives)
    entropies[row_counts < min(_MIN_ROWS_PER_BIN, len(values))] = np.inf
    penalty = _INITIAL_BIN_PENALTY
    while True:
        chosen = _find_optimal_partition(entropies + penalty)
        if len(chosen) < num_bins:
            return distinct_values[splits[chosen]]
        penalty *= _PENALTY_GROWTH


def _choose_candidate_splits(cumulative_row_counts: np.ndarray) -> np.ndarray:
    """Returns indices of distinct values: mostly quantiles of the rows, and some in a long tail."""
    value_count = len(cumulative_row_counts) - 1
    if value_count <= _MAX_CANDIDATE_SPLITS:
        return np.arange(value_count + 1)
    row_ranks = np.linspace(0, cumulative_row_counts[-1], _MAX_CANDIDATE_SPLITS * 3 // 4)
    value_ranks = np.linspace(0, value_count, _MAX_CANDIDATE_SPLITS // 4).astype(int)
    return np.union1d(np.searchsorted(cumulative_row_counts, row_ranks), value_ranks)


def _find_optimal_partition(bin_costs: np.ndarray) -> list[int]:
    """Returns the interior splits of the minimum-cost partition, by dynamic programming."""
    min_costs = np.zeros(len(bin_costs))
    predecessors = np.zeros(len(bin_costs), int)
    for end in range(1, len(bin_costs)):
        costs = min_costs[:end] + bin_costs[end, :end]
        predecessors[end] = costs.argmin()
        min_costs[end] = costs[predecessors[end]]
    splits = []
    split = int(predecessors[-1])
    while split:
        splits.append(split)
        split = int(predecessors[split])
    return splits[::-1]


def compute_robust_scale(values: np.ndarray) -> float:
    """Returns a scale that is robust to outliers: the 95th percentile of non-zero magnitudes."""
    magnitudes = np.abs(values[np.isfinite(values) & (values != 0)])
    if not len(magnitudes):
        return 1.0
    return float(np.clip(np.quantile(magnitudes, _SCALE_QUANTILE, method="lower"), 1e-50, 1e300))


def _x_log_x(x: np.ndarray) -> np.ndarray:
    return x * np.log(np.maximum(x, 1e-30))
