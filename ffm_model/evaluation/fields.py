"""Statistics of each field for the report: coverage, importance and functional dependencies."""

from collections.abc import Callable, Mapping

import numpy as np

from ffm_model.config.features import RESERVED_FEATURE_COUNT, Features
from ffm_model.config.manifest import Manifest
from ffm_model.config.rows import Rows, make_rows
from ffm_model.evaluation.coverage import COVERAGE_FEATURES, compute_row_rates

# A field determines another if it has at most this fraction of the violations that independent
# fields would have, and those would have at least this many.
_MAX_VIOLATION_RATIO = 0.02
_MIN_EXPECTED_VIOLATIONS = 20


def describe_fields(
    features: Features,
    manifest: Manifest,
    counts_by_split: Mapping[str, np.ndarray],
    importance: np.ndarray,
) -> dict[str, dict[str, float]]:
    """Returns each field's size, importance and fractions of rejected, missing and unseen rows."""
    reason_counts = manifest.rows.rejected_by_reason.items()
    fields = {}
    for index, name in enumerate(features.schema.fields):
        prefixes = tuple(f"{column!r} " for column in features.schema.get_raw_columns(name))
        rejected = sum(count for reason, count in reason_counts if reason.startswith(prefixes))
        start, end = features.offsets[index : index + 2]
        rates = {
            split: compute_row_rates(counts[start:end], manifest.splits[split].rows)
            for split, counts in counts_by_split.items()
        }
        fields[name] = {
            "features": int(features.sizes[index]),
            "importance": float(importance[index]),
            "rejected": rejected / manifest.rows.read,
            **{
                f"{split}_{kind}": rates[split][kind]
                for kind in COVERAGE_FEATURES
                for split in rates
            },
        }
    return fields


def compute_permutation_importance(rows: Rows, score: Callable[[Rows], np.ndarray]) -> np.ndarray:
    """Returns each field's permutation importance, as a standard deviation of the logit."""
    starts, counts = locate_entries(rows)
    logits = score(rows)
    permutation = np.random.default_rng(0).permutation(rows.num_rows)
    importance = []
    for field in range(counts.shape[1]):
        permuted_starts = starts.copy()
        permuted_starts[:, field] = starts[permutation, field]
        permuted_counts = counts.copy()
        permuted_counts[:, field] = counts[permutation, field]
        changes = score(_gather_rows(rows, permuted_starts, permuted_counts)) - logits
        # The difference of two independent draws has sqrt(2) times their standard deviation.
        importance.append(np.std(changes) / 2**0.5)
    return np.array(importance)


def make_dependency_test(rows: Rows, features: Features) -> Callable[[int, int], bool]:
    """Returns a test of whether either of two fields determines the other, as user does age."""
    starts, _ = locate_entries(rows)
    # [rows, num_fields]. A set of several features is hashed to the sum of their squared ids.
    hashes = np.add.reduceat(rows.ids.astype(np.int64) ** 2, starts.ravel()).reshape(starts.shape)

    def determines(key_field: int, value_field: int) -> bool:
        is_known = (
            rows.ids[starts[:, key_field]] >= features.offsets[key_field] + RESERVED_FEATURE_COUNT
        )
        keys = hashes[is_known, key_field]
        values = hashes[is_known, value_field]
        if len(keys) < 2:
            return False
        # A violation is a pair of adjacent rows, in key order, with one key and different values.
        order = np.argsort(keys, kind="stable")
        is_same_key = np.diff(keys[order]) == 0
        violations = np.count_nonzero(np.diff(values[order])[is_same_key])
        expected = is_same_key.sum() * np.mean(values[1:] != values[:-1])
        return bool(
            expected >= _MIN_EXPECTED_VIOLATIONS and violations <= _MAX_VIOLATION_RATIO * expected
        )

    return lambda f, g: f != g and (determines(f, g) or determines(g, f))


def locate_entries(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Returns the index of each field's first entry and its entry count, [rows, num_fields]."""
    if len(rows.counts):
        counts = rows.counts.astype(np.int64)
    else:
        counts = np.ones((rows.num_rows, rows.counts.shape[1]), np.int64)
    return np.cumsum(counts).reshape(counts.shape) - counts, counts


def _gather_rows(rows: Rows, starts: np.ndarray, counts: np.ndarray) -> Rows:
    """Inverts `locate_entries`: returns rows whose fields hold the given ranges of entries."""
    lengths = counts.ravel()
    entries = np.repeat(starts.ravel() - np.cumsum(lengths) + lengths, lengths)
    entries += np.arange(len(entries))
    return make_rows(
        counts.shape[1],
        ids=rows.ids[entries],
        values=rows.values[entries] if len(rows.values) else (),
        counts=counts if len(rows.counts) else (),
        labels=rows.labels,
        weights=rows.weights,
    )
