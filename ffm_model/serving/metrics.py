"""The server's Prometheus metrics, in memory that the workers share and that outlives each.

prometheus_client's multiprocess mode needs a writable directory, and a lock and a write for each
sample. Here a worker adds a whole batch to its own record.
"""

import bisect
import calendar
import mmap
import os
import threading
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import prometheus_client as prometheus
from prometheus_client import core

from ffm_model.config.limits import MAX_FIELDS, MAX_JOINS
from ffm_model.evaluation.coverage import (
    COVERAGE_FEATURES,
    get_baseline_rate,
    get_unknown_key_counts,
)
from ffm_model.export.model import Model
from ffm_model.serving.watcher import Loaded, Watcher

_LATENCY_BOUNDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 1, 5)
_PROBABILITY_BOUNDS = np.array([0.001, 0.003, 0.01, 0.03, 0.05, *np.arange(1, 10) / 10])
# Scores are bucketed by their logit, which suits any task.
_BINARY_LOGIT_BOUNDS = np.log(_PROBABILITY_BOUNDS / (1 - _PROBABILITY_BOUNDS))
_REGRESSION_LOGIT_BOUNDS = np.linspace(-6.5, 6.5, len(_PROBABILITY_BOUNDS))
# One worker's record. A histogram is its bucket counts, including +Inf, and then its sum.
# `scores` and `coverage_counts` describe only the version that `servable_id` identifies.
_RECORD = np.dtype(
    [
        ("statuses", float, 600),
        ("latencies", float, len(_LATENCY_BOUNDS) + 2),
        ("ignored_keys", float, 1),
        ("is_waiting", np.int64, 1),
        ("servable_id", np.int64, 1),
        ("scores", float, len(_PROBABILITY_BOUNDS) + 2),
        ("coverage_counts", float, 2 * MAX_FIELDS + MAX_JOINS),
    ]
)


def allocate_records(model_count: int, worker_count: int, descriptor: int | None) -> np.ndarray:
    """Returns records [models, workers] in the file `descriptor`, or else in private memory."""
    if descriptor is None:
        return np.zeros((model_count, worker_count), _RECORD)
    size = model_count * worker_count * _RECORD.itemsize
    os.ftruncate(descriptor, size)
    return np.frombuffer(mmap.mmap(descriptor, size), _RECORD).reshape(model_count, worker_count)


class MetricsExporter:
    """Exports every model's metrics. With several models, each sample has a `model` label."""

    def __init__(self, metrics_by_model: Mapping[str, "ServerMetrics"]) -> None:
        self._metrics_by_model = metrics_by_model
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self._registry.register(self)

    def render_metrics(self) -> bytes:
        """Returns the metrics in Prometheus's text format."""
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterable[core.Metric]:
        """Returns each metric once, with the samples of every model."""
        merged: dict[str, core.Metric] = {}
        for name, metrics in self._metrics_by_model.items():
            labels = {"model": name} if len(self._metrics_by_model) > 1 else {}
            for metric in metrics.collect():
                empty_metric = core.Metric(metric.name, metric.documentation, metric.type)
                target = merged.setdefault(metric.name, empty_metric)
                for sample in metric.samples:
                    target.add_sample(sample.name, labels | sample.labels, sample.value)
        return merged.values()


class ServerMetrics:
    """Writes one worker's record of one model, and reports the sum of all workers' records.

    Args:
        watcher: The source of the current version, or None to count only responses.
        records: A record for each worker.
        worker_index: This worker's record. A restarted worker continues its predecessor's.
    """

    def __init__(self, watcher: Watcher | None, records: np.ndarray, worker_index: int) -> None:
        self._records = records
        self._watcher = watcher
        self._record = {name: self._records[name][worker_index] for name in _RECORD.names or ()}
        # A memoryview updates one element several times faster than an array does.
        self._statuses = self._record["statuses"].data
        self._latencies = self._record["latencies"].data
        self._lock = threading.Lock()

    def count_response(
        self, status: int, seconds: float | None = None, ignored_key_count: int = 0
    ) -> None:
        """Counts a response. Only the event loop calls this."""
        self._statuses[status] += 1
        if seconds is not None:
            self._latencies[bisect.bisect_left(_LATENCY_BOUNDS, seconds)] += 1
            self._latencies[-1] += seconds
        if ignored_key_count:
            self._record["ignored_keys"] += ignored_key_count

    def observe(self, model: Model, logits: np.ndarray, coverage_counts: list[int]) -> None:
        """Counts scored rows, if `model` is the current version."""
        current = self._watcher.current if self._watcher else None
        if not current or model is not current.engine.model:
            return
        record = self._record
        servable_id = _get_servable_id(current)
        with self._lock:
            if record["servable_id"][0] != servable_id:
                record["scores"][:] = 0
                record["coverage_counts"][:] = 0
                record["servable_id"][0] = servable_id
            bucket_indices = _get_logit_bounds(model).searchsorted(logits)
            record["scores"] += np.bincount(bucket_indices, minlength=len(record["scores"]))
            record["scores"][-1] += model.task.compute_outputs(logits).sum()
            record["coverage_counts"][: len(coverage_counts)] += coverage_counts

    def publish_readiness(self) -> None:
        """Tells the other workers whether this one is still waiting for its first version."""
        self._record["is_waiting"][0] = not (self._watcher and self._watcher.loaded)

    def has_waiting_worker(self) -> bool:
        """Whether any worker accepts requests but has no version."""
        return bool(self._records["is_waiting"].any())

    def collect(self) -> Iterator[core.Metric]:
        """Yields each metric, summed over the workers."""
        records = self._records
        requests = core.CounterMetricFamily(
            "ffm_requests", "Predictions and errors", labels=["status"]
        )
        status_counts = records["statuses"].sum(axis=0)
        for status in np.flatnonzero(status_counts):
            requests.add_metric([str(status)], status_counts[status])
        yield requests
        if not self._watcher:
            return
        latency_bounds = np.array(_LATENCY_BOUNDS)
        yield _make_histogram(
            "ffm_predict_seconds", "Prediction latency", latency_bounds, records["latencies"]
        )
        yield core.CounterMetricFamily(
            "ffm_ignored_keys", "Unused request keys", records["ignored_keys"].sum()
        )
        yield core.GaugeMetricFamily(
            "ffm_broken_versions", "Newer versions that fail to load", len(self._watcher.failures)
        )
        if current := self._watcher.current:
            yield from self._collect_version_metrics(current)

    def _collect_version_metrics(self, current: Loaded) -> Iterator[core.Metric]:
        model = current.engine.model
        records = self._records[self._records["servable_id"][:, 0] == _get_servable_id(current)]
        yield core.GaugeMetricFamily(
            "ffm_model_version", "The version served", current.servable.version
        )
        yield core.GaugeMetricFamily(
            "ffm_model_published_timestamp_seconds",
            "When this version was published",
            current.publication_time,
        )
        yield core.GaugeMetricFamily(
            "ffm_model_data_date_timestamp_seconds",
            "Midnight UTC at the start of the newest day in this version's data",
            calendar.timegm(current.data_date.timetuple()) if current.data_date else np.nan,
        )
        score_bounds = model.task.compute_outputs(_get_logit_bounds(model))
        yield _make_histogram("ffm_score", "This version's scores", score_bounds, records["scores"])
        row_count = records["scores"][:, :-1].sum()
        field_counts = iter(records["coverage_counts"].sum(axis=0))
        for kind in COVERAGE_FEATURES:
            name = f"ffm_field_{kind}"
            summary = f"Rows in which a field is {kind}"
            totals = core.CounterMetricFamily(name, summary, labels=["field"])
            fractions = core.GaugeMetricFamily(f"{name}_share", summary, labels=["field", "rows"])
            for field, count in zip(model.info.data_schema.fields, field_counts, strict=False):
                totals.add_metric([field], count)
                fractions.add_metric([field, "served"], count / row_count if row_count else np.nan)
                fractions.add_metric(
                    [field, "training"], get_baseline_rate(model.info, field, kind)
                )
            yield totals
            yield fractions
        unknown_keys = core.CounterMetricFamily(
            "ffm_join_unknown", "Rows whose key a join's table lacks", labels=["join"]
        )
        coverage_counts = records["coverage_counts"].sum(axis=0)
        for join, count in get_unknown_key_counts(model.info, coverage_counts).items():
            unknown_keys.add_metric([join], count)
        yield unknown_keys


def _get_servable_id(loaded: Loaded) -> int:
    """Returns the same id in every process: unlike strings, numbers have a fixed hash."""
    return hash((loaded.servable.version, loaded.servable.modified_time))


def _get_logit_bounds(model: Model) -> np.ndarray:
    if model.task.inverse_link.function == "sigmoid":
        return _BINARY_LOGIT_BOUNDS
    return _REGRESSION_LOGIT_BOUNDS


def _make_histogram(
    name: str, summary: str, bounds: np.ndarray, worker_histograms: np.ndarray
) -> core.Metric:
    """Sums the workers' histograms.

    HistogramMetricFamily omits `_count` and `_sum` if a bound is negative, as a regression's can
    be, so the samples are added here.
    """
    *bucket_counts, total = worker_histograms.sum(axis=0)
    digit_count = np.finfo(bounds.dtype).precision
    labels = [*(str(float(f"{bound:.{digit_count}g}")) for bound in bounds), "+Inf"]
    # Bounds that round to the same label become one bucket.
    cumulative_counts = dict(zip(labels, np.cumsum(bucket_counts), strict=True))
    histogram = core.Metric(name, summary, "histogram")
    for label, count in cumulative_counts.items():
        histogram.add_sample(f"{name}_bucket", {"le": label}, count)
    histogram.add_sample(f"{name}_count", {}, cumulative_counts["+Inf"])
    histogram.add_sample(f"{name}_sum", {}, total)
    return histogram
