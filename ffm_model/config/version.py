"""The record that each version in a store carries, as `assets.extra/version.json`."""

import datetime
from collections.abc import Mapping
from typing import Any

import pydantic

from ffm_model.config.delays import Observation
from ffm_model.config.manifest import StoredDocument
from ffm_model.config.registry import list_loss_names
from ffm_model.config.settings import Settings

# The size and modification time of each file, by its path relative to the data's root.
FileStamps = dict[str, tuple[int, float]]


def get_loss_name(metrics: Mapping[str, Any]) -> str:
    """Returns the name of the mean loss among any task's metrics."""
    return next(name for name in list_loss_names() if name in metrics)


def get_loss(metrics: Mapping[str, Any]) -> float:
    """Returns the mean loss among any task's metrics."""
    return metrics[get_loss_name(metrics)]


class Partition(pydantic.BaseModel):
    """The files of one day that a model was trained on, and their usable rows.

    Attributes:
        observation: For a delayed label, the time up to which the model has their conversions.
        waived: For a delayed label, the checks that stay waived when the files are rewritten.
    """

    files: FileStamps
    rows: int
    impressions: float | None = None
    observation: Observation | None = None
    waived: list[str] | None = None

    @property
    def size(self) -> float:
        """The row count or, for aggregated rows, the impression count."""
        return self.rows if self.impressions is None else self.impressions


class FieldStatistics(pydantic.BaseModel):
    """One field on one day. A statistic that could not be computed is None.

    Attributes:
        missing: The fraction of its values that are missing.
        unseen: The fraction of its other values that are out of the champion's vocabulary.
        drift: The distance from the previous day's distribution, from 0 to 1.
        importance_ratio: Its permutation importance, over the one that the champion predicts.
    """

    missing: float | None = None
    unseen: float | None = None
    drift: float | None = None
    importance_ratio: float | None = None


class DayStatistics(pydantic.BaseModel):
    """The statistics of a day, from the run that first validated it.

    Attributes:
        metrics: The champion's metrics on a sample of the day, which it was not trained on.
        gain: The relative decrease in loss from the champion to the new version, at the gate.
        label_magnitude: For a regression, the geometric mean of the non-zero absolute labels.
        fields: Each field's statistics.
    """

    metrics: dict[str, Any] | None = None
    gain: float | None = None
    label_magnitude: float | None = None
    fields: dict[str, FieldStatistics] = {}


class WarmStartGap(pydantic.BaseModel):
    """A comparison of a warm and a cold start on the same gate rows.

    Attributes:
        date: The newest day of the run that trained both.
        age_days: The days since the cold start that the warm start descends from.
        gap: The warm start's loss over the cold start's, minus 1.
        standard_error: The standard error of `gap`.
    """

    date: datetime.date
    age_days: int
    gap: float
    standard_error: float


class Version(StoredDocument):
    """The lineage and the metrics of a published model.

    Attributes:
        version: Its number in the store.
        parent: The version that was served when its model was trained.
        start: `cold`, `warm` or `rollback`, and `reason` says why.
        date: The newest day in its data.
        rebuilt: The newest day of the cold start that it descends from.
        days: The partitions of its window.
        latest_date: The newest day of any run so far. A rollback keeps it.
        latest_inputs: The fingerprint of that run's files, schema and settings. A rollback
            keeps it.
        settings: The training settings.
        explicit_settings: The names of those that were set. None in records before 0.3.0.
        metrics: Its metrics on the gate rows, before it was trained on them.
        served_metrics: Its parent's metrics on the same rows.
        rival_metrics: Those of the run's other candidate, on the same rows.
        parent_next_day_loss: Its parent's loss on a sample of the whole newest day.
        warm_start_gap: The latest comparison of a warm and a cold start.
        owed_rebuild: Why a cold start was due, if it lost to the warm start.
        waived: The checks that failed and were waived.
        history: The statistics of recent days.
        profile: For each field, the frequencies of its most frequent features on the newest day.
        quantiles: For each numeric field, points of its distribution function on that day.
    """

    format_version: int = 2
    version: int
    parent: int | None = None
    start: str
    reason: str
    published: datetime.datetime
    date: datetime.date
    rebuilt: datetime.date
    days: dict[datetime.date, Partition]
    latest_date: datetime.date
    latest_inputs: str
    settings: Settings
    explicit_settings: list[str] | None = None
    metrics: dict[str, Any]
    served_metrics: dict[str, Any] | None = None
    rival_metrics: dict[str, Any] | None = None
    parent_next_day_loss: float | None = None
    warm_start_gap: WarmStartGap | None = None
    owed_rebuild: str | None = None
    waived: list[str] = pydantic.Field(default_factory=list)
    history: dict[datetime.date, DayStatistics] = pydantic.Field(default_factory=dict)
    profile: dict[str, dict[int, float]]
    quantiles: dict[str, list[tuple[float, float]]] = pydantic.Field(default_factory=dict)

    @classmethod
    def migrate(cls, document: dict[str, Any]) -> dict[str, Any]:
        if "expected_loss" in document:
            document = document | {"parent_next_day_loss": document["expected_loss"]}
        if document["format_version"] > 1:
            return document
        # Format 1 has `metrics` from a random holdout. Only the parent's are from a later day.
        metrics = document.get("served_metrics") if document["start"] == "warm" else None
        fields = {
            name: {"missing": frequencies["0"]} for name, frequencies in document["profile"].items()
        }
        return document | {"history": {document["date"]: {"metrics": metrics, "fields": fields}}}
