"""Computes the statistics of a run's days, applies the data checks, and extends the history."""

import dataclasses
import datetime
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ffm_model.config.base import fingerprint
from ffm_model.config.version import DayStatistics
from ffm_model.decoding.block import Block
from ffm_model.inference.predictor import Predictor
from ffm_model.models.tasks.base import create_task
from pipelines.retraining import data_checks
from pipelines.retraining.columns import convert_block
from pipelines.retraining.field_statistics import FieldDistributions, FieldMeasurement, Snapshot
from pipelines.retraining.importance import measure_importances
from pipelines.retraining.label_statistics import (
    compare_predicted_mean,
    compare_sample_means,
    estimate_label_magnitude,
)
from pipelines.retraining.plan import Plan
from pipelines.retraining.quarantine import Quarantine
from pipelines.retraining.ranking import CatalogRanker
from pipelines.retraining.reader import StagedWindow
from pipelines.retraining.scores import Sample, ScoredSample, encode_logged_values, score_rows
from pipelines.retraining.waivers import GATE_CHECK_NAMES, CheckFailure, Waivers

# Long enough to include an event that happens once a month.
_HISTORY_DAYS = 35

BlocksByDate = Mapping[datetime.date, Block]


@dataclasses.dataclass
class DayResult:
    """The outcome of validating one day.

    Attributes:
        failures: Those that are not waived.
        metrics: The champion's metrics on the day's sample, if it was scored.
    """

    date: datetime.date
    failures: list[CheckFailure] = dataclasses.field(default_factory=list)
    metrics: dict[str, Any] | None = None
    measurements: dict[str, FieldMeasurement] = dataclasses.field(default_factory=dict)


class DataValidator:
    """Validates days in date order. A day that passes joins the history; one that fails does not.

    With a champion, `validate_with_champion` does everything. Without one, `validate_labels` runs
    before training and `validate_fields` after it, and they compare days within the window.
    """

    def __init__(
        self, plan: Plan, window: StagedWindow, quarantine: Quarantine, waivers: Waivers
    ) -> None:
        self._plan = plan
        self._gate = plan.config.gate
        self._window = window
        self._quarantine = quarantine
        self._waivers = waivers
        self._quarantined_dates = set(quarantine.list_dates())
        self._history: dict[datetime.date, DayStatistics] = {}
        if plan.champion and plan.can_score_champion:
            for date, day in plan.champion.record.history.items():
                if date not in plan.config.exclude_dates:
                    self._history[date] = day

    @property
    def history(self) -> dict[datetime.date, DayStatistics]:
        """The most recent days that passed, in date order."""
        return dict(sorted(self._history.items())[-_HISTORY_DAYS:])

    def validate_with_champion(self, champion: Predictor, blocks: BlocksByDate) -> list[DayResult]:
        """Validates the samples of the files that the champion was not trained on."""
        assert self._plan.champion
        record = self._plan.champion.record
        previous_day = Snapshot(record.profile, record.quantiles)
        results = []
        for date, raw_block in blocks.items():
            block = convert_block(raw_block, self._plan.schema, champion.schema)
            rows = encode_logged_values(champion, block)
            scored = score_rows(champion, rows, self._make_sample(block))
            if champion.schema.ranks_catalog:
                scored = CatalogRanker(self._plan.schema, raw_block).rank_items(champion)
            distributions = FieldDistributions.from_rows(champion.model.features, block, rows)
            result = DayResult(date, [], scored.metrics, distributions.measure_fields(previous_day))
            is_new_day = date > record.date
            if not is_new_day:  # A late file may hold just one hour or one region of its day.
                for measurement in result.measurements.values():
                    measurement.statistics.drift = None

            failures = [
                self._check_size(date),
                self._check_predicted_mean(scored) or self._check_magnitude(scored.sample),
                self._check_aucs(scored, record.metrics.get("auc")),
                *self._check_fields(result),
            ]
            if not self._is_backfill(date) and not champion.schema.ranks_catalog:
                failures += self._check_importances(result, champion, block, scored)
            self._conclude(result, failures)
            results.append(result)
            if is_new_day and not result.failures:
                self._add_to_history(date, scored.sample, scored.metrics)
                self._add_fields_to_history(result, champion)
                previous_day = distributions.take_snapshot()
        return results

    def validate_labels(self, blocks: BlocksByDate) -> list[DayResult]:
        """Compares days' sizes and labels with those of the window's other days."""
        samples = {date: self._make_sample(block) for date, block in blocks.items()}
        references = {date: samples[date] for date in samples if not self._needs_check(date)}
        for date, sample in references.items():
            self._add_to_history(date, sample)
        results = []
        for date in filter(self._needs_check, samples):
            sample = samples[date]
            mean_failure = self._check_sample_mean(sample, references.values())
            result = DayResult(date)
            self._conclude(
                result, [self._check_size(date), mean_failure or self._check_magnitude(sample)]
            )
            results.append(result)
            if not result.failures:
                self._add_to_history(date, sample)
        return results

    def validate_fields(self, predictor: Predictor, blocks: BlocksByDate) -> list[DayResult]:
        """Compares days' fields with those of earlier days, under a model trained on them all.

        That model has every token, so a token that no earlier day has counts as unseen.
        """
        previous_day = None
        earlier_counts: dict[str, np.ndarray] = {}
        results = []
        for date, raw_block in blocks.items():
            block = convert_block(raw_block, self._plan.schema, predictor.schema)
            rows = encode_logged_values(predictor, block)
            distributions = FieldDistributions.from_rows(predictor.model.features, block, rows)
            measurements = distributions.measure_fields(previous_day, earlier_counts)
            result = DayResult(date, measurements=measurements)
            if self._needs_check(date):
                self._conclude(result, self._check_fields(result))
                results.append(result)
            if not result.failures:
                self._add_fields_to_history(result, predictor)
                previous_day = distributions.take_snapshot()
                for name, counts in distributions.counts.items():
                    earlier_counts[name] = counts + earlier_counts.get(name, 0)
        return results

    def quarantine_newest_day(self, gate_failures: Iterable[CheckFailure]) -> None:
        """Records that training on the newest day made every candidate fail the gate."""
        date = self._plan.window.newest_date
        failures = [
            CheckFailure(check, f"the model that was trained on it was refused: {reason}")
            for check, reason in gate_failures
        ]
        self._quarantine.add(date, self._compute_fingerprint(date), failures)

    def _compute_fingerprint(self, date: datetime.date) -> str:
        return fingerprint(self._plan.window.get_stamps(date), self._plan.schema, self._gate)

    def _conclude(self, result: DayResult, outcomes: Iterable[CheckFailure | None]) -> None:
        """Sets the result's failures, with those from an earlier run, and quarantines the day."""
        inputs = self._compute_fingerprint(result.date)
        earlier_failures = self._quarantine.read_failures(result.date, inputs)
        if result.date == self._plan.window.newest_date:  # The gate will check it again.
            earlier_failures = [f for f in earlier_failures if f.check not in GATE_CHECK_NAMES]
        failures: dict[str, CheckFailure] = {}
        rewritten = self._plan.rewritten_partitions.get(result.date)
        waived_checks = rewritten.waived if rewritten and rewritten.waived else []
        for failure in [*outcomes, *earlier_failures]:
            if failure and failure.check not in waived_checks:
                failures.setdefault(failure.check, failure)
        result.failures = self._waivers.apply(failures.values())
        if result.failures:
            self._quarantine.add(result.date, inputs, list(failures.values()))

    def _needs_check(self, date: datetime.date) -> bool:
        """Without the champion's scores, the days that need no check are the reference."""
        if date == self._plan.window.newest_date or date in self._quarantined_dates:
            return True
        is_new = self._plan.champion is not None and date in self._plan.new_files
        return is_new and not self._is_backfill(date)

    def _is_backfill(self, date: datetime.date) -> bool:
        """Whether a day is older than the champion's, as after an increase of `window_days`."""
        champion = self._plan.champion
        if not champion or date in self._quarantined_dates:
            return False
        return date < min(champion.record.days)

    def _make_sample(self, block: Block) -> Sample:
        # A day's sample has been through only the negative sampling that the files came with.
        schema = self._plan.schema
        return Sample.from_block(block, schema.negative_rate / schema.rate_to_sample)

    def _check_size(self, date: datetime.date) -> CheckFailure | None:
        if self._is_backfill(date):
            return None
        trained = self._plan.champion.record.days if self._plan.champion else {}
        partitions = dict(trained)
        for other in self._plan.window.days:
            if other == date or other not in self._quarantined_dates:
                partitions[other] = self._window.describe_partition(other)
        if date in trained and partitions[date].size >= trained[date].size:
            return None
        return data_checks.check_size(date, partitions, self._gate)

    def _check_predicted_mean(self, scored: ScoredSample) -> CheckFailure | None:
        biases = [_compute_bias(day.metrics or {}) for day in self.history.values()]
        history = [bias for bias in biases if bias is not None]
        return data_checks.check_label_mean(compare_predicted_mean(scored), history, self._gate)

    def _check_sample_mean(
        self, sample: Sample, references: Iterable[Sample]
    ) -> CheckFailure | None:
        """Fails if the mean label is unlike that of every reference day."""
        failure = None
        for reference in references:
            comparison = compare_sample_means(sample, reference, self._is_binary)
            failure = data_checks.check_label_mean(comparison, [], self._gate)
            if not failure:
                break
        return failure

    def _check_magnitude(self, sample: Sample) -> CheckFailure | None:
        if self._is_binary or not (magnitude := estimate_label_magnitude(sample)):
            return None
        history = [day.label_magnitude for day in self.history.values() if day.label_magnitude]
        return data_checks.check_label_magnitude(magnitude, history, self._gate)

    def _check_aucs(self, scored: ScoredSample, holdout_auc: float | None) -> CheckFailure | None:
        if not (estimate := scored.estimate_auc()):
            return None
        aucs = [(day.metrics or {}).get("auc") for day in self.history.values()]
        history = [auc for auc in aucs if auc is not None]
        failure = data_checks.check_auc(estimate, history, holdout_auc, self._gate)
        return failure or data_checks.check_segment_aucs(estimate, scored.estimate_segment_aucs())

    def _check_fields(self, result: DayResult) -> list[CheckFailure | None]:
        schema = self._plan.schema
        days = self.history.values()
        failures = []
        for name, measurement in result.measurements.items():
            if not self._has_field(result.date, name):
                continue
            history = [day.fields[name] for day in days if name in day.fields]
            is_optional = not schema.optional_columns.isdisjoint(schema.get_raw_columns(name))
            failures += [
                data_checks.check_missing_rate(name, measurement, history, is_optional, self._gate),
                data_checks.check_distribution(name, measurement, history, self._gate),
            ]
        return failures

    def _check_importances(
        self, result: DayResult, champion: Predictor, block: Block, scored: ScoredSample
    ) -> list[CheckFailure | None]:
        """Also adds each importance ratio to the result's measurements."""
        days = self.history.values()
        failures = []
        for name, importance in measure_importances(champion, block, scored).items():
            result.measurements[name].statistics.importance_ratio = importance.ratio
            if self._has_field(result.date, name):
                ratios = [day.fields[name].importance_ratio for day in days if name in day.fields]
                history = [ratio for ratio in ratios if ratio is not None]
                failures.append(data_checks.check_importance(name, importance, history, self._gate))
        return failures

    def _add_to_history(
        self, date: datetime.date, sample: Sample, metrics: dict[str, Any] | None = None
    ) -> None:
        magnitude = None if self._is_binary else estimate_label_magnitude(sample)
        self._history[date] = DayStatistics(
            metrics=metrics, label_magnitude=magnitude.value if magnitude else None
        )

    def _add_fields_to_history(self, result: DayResult, predictor: Predictor) -> None:
        # Statistics under one type of a field say little about another type.
        self._history[result.date].fields = {
            name: measurement.statistics
            for name, measurement in result.measurements.items()
            if self._has_field(result.date, name)
            and self._plan.schema.fields[name].type == predictor.schema.fields[name].type
        }

    def _has_field(self, date: datetime.date, name: str) -> bool:
        """Whether a day's files give a field. An aggregate drifts as its history grows."""
        schema = self._plan.schema
        if name not in schema.fields or self._window.lacks_field(date, name):
            return False
        return set(schema.internal_columns).isdisjoint(schema.get_graph_inputs(name))

    @property
    def _is_binary(self) -> bool:
        return create_task(self._plan.schema).is_binary


def _compute_bias(metrics: Mapping[str, Any]) -> float | None:
    """Returns the mean label minus the mean prediction, if the task's metrics have them."""
    for observed, predicted in (
        ("positive_rate", "mean_probability"),
        ("mean_label", "mean_prediction"),
    ):
        if observed in metrics:
            return float(metrics[observed] - metrics[predicted])
    return None
