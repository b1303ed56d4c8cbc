"""Measures each field of a day: its missing rate, its out-of-vocabulary rate and its drift."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from ffm_model.config.features import MISSING, RESERVED_FEATURE_COUNT, UNSEEN, Features
from ffm_model.config.fields import Numeric, has_vocabulary
from ffm_model.config.rows import Rows
from ffm_model.config.version import FieldStatistics
from ffm_model.decoding.block import Block
from ffm_model.evaluation.coverage import compute_missing_rate, compute_unseen_rate
from pipelines.preprocessing.features.derived import derive_block

_TOP_FEATURE_COUNT = 20
_QUANTILES = np.linspace(0, 1, 21)
_MIN_VALUE_COUNT = 30


class Snapshot(NamedTuple):
    """The summary of a day that the next day is compared with. `Version` describes its parts."""

    profile: dict[str, dict[int, float]]
    quantiles: dict[str, list[tuple[float, float]]]


class FieldMeasurement(NamedTuple):
    """A field's statistics, and the counts that their sampling error depends on.

    Attributes:
        row_count: The number of its values, missing or not.
        value_count: The number of those that are not missing.
        largest_change: A description of the largest contribution to the drift.
    """

    statistics: FieldStatistics
    row_count: int
    value_count: int
    largest_change: str = ""


class _Drift(NamedTuple):
    distance: float | None = None
    largest_change: str = ""


@dataclasses.dataclass(frozen=True)
class FieldDistributions:
    """The distribution of each field in a sample of a day.

    Attributes:
        features: The vocabularies and bins that the sample was encoded with.
        counts: For each field, the count of each of its features.
        sorted_values: For each numeric field without a vocabulary, its finite values.
    """

    features: Features
    counts: dict[str, np.ndarray]
    sorted_values: dict[str, np.ndarray]

    @classmethod
    def from_rows(cls, features: Features, block: Block, rows: Rows) -> Self:
        """Counts a block and the `rows` that it was encoded as."""
        schema = features.schema
        feature_counts = np.bincount(rows.ids, minlength=features.offsets[-1])
        field_counts = np.split(feature_counts, features.offsets[1:-1])
        derived_schema = schema.after_derive
        numbers = derive_block(block, schema).numbers
        sorted_values = {}
        for name, field in schema.fields.items():
            if isinstance(field, Numeric) and not has_vocabulary(field):
                values = numbers[
                    derived_schema.numeric_columns.index(derived_schema.get_column(name))
                ]
                sorted_values[name] = np.sort(values[np.isfinite(values)])
        return cls(features, dict(zip(schema.fields, field_counts, strict=True)), sorted_values)

    def take_snapshot(self) -> Snapshot:
        """Returns the frequencies of the top features, and the quantiles of the numbers."""
        profile = {}
        for name, counts in self.counts.items():
            indices = (MISSING, UNSEEN, *_find_top_features(counts))
            profile[name] = {index: counts[index] / counts.sum() for index in indices}
        quantiles = {}
        for name, values in self.sorted_values.items():
            if len(values) >= _MIN_VALUE_COUNT:
                points = np.unique(np.quantile(values, _QUANTILES, method="lower"))
                quantiles[name] = list(zip(points, _evaluate_cdf(values, points), strict=True))
        return Snapshot(profile, quantiles)

    def measure_fields(
        self, previous: Snapshot | None, earlier_counts: Mapping[str, np.ndarray] | None = None
    ) -> dict[str, FieldMeasurement]:
        """Measures each field against the `previous` day.

        With `earlier_counts`, a feature whose count there is 0 is out of vocabulary too.
        """
        measurements = {}
        for name, counts in self.counts.items():
            value_count = int(counts[UNSEEN:].sum())
            drift = _Drift()
            if previous and value_count >= _MIN_VALUE_COUNT:
                if name in self.sorted_values:
                    drift = self._compute_kolmogorov_distance(name, previous)
                else:
                    drift = self._compute_total_variation(name, previous)
            statistics = FieldStatistics(missing=compute_missing_rate(counts), drift=drift.distance)
            if has_vocabulary(self.features.schema.fields[name]) and drift.distance is not None:
                earlier = earlier_counts[name] if earlier_counts else None
                statistics.unseen = compute_unseen_rate(counts, earlier)
            measurements[name] = FieldMeasurement(
                statistics, int(counts.sum()), value_count, drift.largest_change
            )
        return measurements

    def _compute_kolmogorov_distance(self, name: str, previous: Snapshot) -> _Drift:
        """Returns the largest difference between the two days' distribution functions."""
        values = self.sorted_values[name]
        if name not in previous.quantiles or not len(values):
            return _Drift()
        points, previous_cdf = np.transpose(previous.quantiles[name])
        if len(points) == 1 and values[0] == values[-1]:  # Constant within a day, as a date is.
            return _Drift()
        cdf = _evaluate_cdf(values, points)
        differences = np.abs(cdf - previous_cdf)
        index = differences.argmax()
        return _Drift(
            float(differences[index]),
            f"{cdf[index]:.0%} are at most {points[index]:g}, against {previous_cdf[index]:.0%}",
        )

    def _compute_total_variation(self, name: str, previous: Snapshot) -> _Drift:
        """Returns the total variation distance over either day's top features and the remainder."""
        counts = self.counts[name]
        profile = dict(previous.profile[name])
        present_fraction = 1 - profile.pop(MISSING)
        if not present_fraction:
            return _Drift()
        profile = {index: frequency / present_fraction for index, frequency in profile.items()}
        value_count = counts[UNSEEN:].sum()
        # A feature outside the previous top was at most as frequent as the last one inside it.
        max_frequency = min(
            (profile[index] for index in profile if index >= RESERVED_FEATURE_COUNT), default=0
        )
        for index in set(_find_top_features(counts)).difference(profile):
            remainder = round(1 - sum(profile.values()), 9)
            profile[index] = max(0, min(counts[index] / value_count, max_frequency, remainder))

        indices = list(profile)
        previous_frequencies = np.array(list(profile.values()))
        if np.count_nonzero(previous_frequencies) == 1 == np.count_nonzero(counts[UNSEEN:]):
            return _Drift()  # Constant within a day, as a holiday flag is.
        frequencies = counts[indices] / value_count
        differences = frequencies - previous_frequencies
        largest = int(np.abs(differences).argmax())
        offset = self.features.offsets[list(self.counts).index(name)]
        feature = self.features.get_feature_name(offset + indices[largest])
        return _Drift(
            float(np.abs(differences).sum() + abs(differences.sum())) / 2,
            f"{frequencies[largest]:.0%} are {feature!r:.100}, "
            f"against {previous_frequencies[largest]:.0%}",
        )


def _find_top_features(counts: np.ndarray) -> list[int]:
    indices = RESERVED_FEATURE_COUNT + np.flatnonzero(counts[RESERVED_FEATURE_COUNT:])
    order = np.argsort(-counts[indices], kind="stable")
    return list(indices[order[:_TOP_FEATURE_COUNT]].tolist())


def _evaluate_cdf(sorted_values: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.searchsorted(sorted_values, points, side="right") / len(sorted_values)
