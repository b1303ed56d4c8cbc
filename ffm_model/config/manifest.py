"""The layout of a run directory, and the manifest that describes its records."""

import functools
import json
from typing import Any, Self

import pydantic

from ffm_model.config.delays import DelayDistribution
from ffm_model.config.errors import FfmError
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.config.tables import TableStatistics

TRAIN = "train"
VALID = "valid"
# Only a retraining run has this split.
GATE = "gate"

RECORDS_DIR = "records"
TRANSFORM_DIR = "transform"
REJECTED_DIR = "rejected"
MODEL_DIR = "model"
METRICS_FILE = "metrics.json"
REPORT_FILE = "report.html"
TENSORBOARD_DIR = "tensorboard"
SETTINGS_FILE = "settings.yaml"
TUNING_FILE = "tuning.json"
# Holds the TRAINED_ENTRIES of a run's previous records.
PREVIOUS_DIR = "previous"
TRAINED_ENTRIES = (
    MODEL_DIR, METRICS_FILE, REPORT_FILE, TENSORBOARD_DIR, SETTINGS_FILE, TUNING_FILE
)  # fmt: skip
RUN_ENTRIES = (
    RECORDS_DIR, TRANSFORM_DIR, REJECTED_DIR, MODEL_DIR, METRICS_FILE, REPORT_FILE, TENSORBOARD_DIR
)  # fmt: skip
# Inside REJECTED_DIR: the rejected rows of a run that failed because of them.
FAILED_DIR = "failed-run"
# Inside a model.
MODEL_INFO_FILE = "assets.extra/ffm.json"
MODEL_FEATURES_FILE = "assets.extra/features.parquet"
MODEL_TABLES_DIR = "assets.extra/tables"
MODEL_ONNX_FILE = "assets.extra/model.onnx"
# Inside a store: each version's report, metrics and checkpoint.
RUNS_DIR = "_runs"
# Inside a run.
MANIFEST_FILE = f"{RECORDS_DIR}/manifest.json"
RAW_GRAPH_DIR = f"{TRANSFORM_DIR}/transform_fn"
PACKED_GRAPH_DIR = f"{TRANSFORM_DIR}/packed_fn"
FEATURES_FILE = f"{TRANSFORM_DIR}/features.parquet"
TABLES_DIR = f"{TRANSFORM_DIR}/tables"


class StoredDocument(pydantic.BaseModel):
    """A JSON document that later releases must open. Subclasses set their `format_version`."""

    model_config = pydantic.ConfigDict(
        defer_build=True, serialize_by_alias=True, validate_by_name=True
    )

    format_version: int = 1

    @classmethod
    def from_json(cls, data: bytes, path: str) -> Self:
        """Reads a document, and rejects one that is damaged or has an unknown format version."""
        current_version = cls.model_fields["format_version"].default
        try:
            document: dict[str, Any] = dict(json.loads(data))
            version = document.get("format_version")
            if version not in range(1, current_version + 1):
                raise FfmError(
                    f"{path} has format version {version}, but this release reads up to version "
                    f"{current_version}. Upgrade ffm to open it."
                )
            return cls.model_validate(cls.migrate(document) | {"format_version": current_version})
        except (KeyError, TypeError, ValueError) as error:
            raise FfmError(f"{path} is damaged. Restore it or make it again. {error}") from None

    @classmethod
    def migrate(cls, document: dict[str, Any]) -> dict[str, Any]:
        """Converts a document of any earlier format to the current one."""
        return document

    def to_json(self) -> bytes:
        """Returns the document. Fields that are None are omitted."""
        return self.model_dump_json(exclude_none=True).encode()


class RowCounts(pydantic.BaseModel):
    """The input's row counts: `read` is `used` plus `rejected` plus `sampled_out`."""

    read: int = 0
    used: int = 0
    rejected: int = 0
    sampled_out: int = 0
    rejected_by_reason: dict[str, int] = {}

    def __str__(self) -> str:
        return (
            f"{self.read:,} rows read = {self.used:,} used + {self.rejected:,} rejected + "
            f"{self.sampled_out:,} sampled out"
        )


class Shard(pydantic.BaseModel):
    """One TFRecord file, named relative to RECORDS_DIR, and its records' offsets and sizes."""

    name: str
    offsets: list[int]
    record_rows: list[int]
    record_entries: list[int]
    num_bytes: int
    weight: float
    positive_weight: float

    @property
    def rows(self) -> int:
        """The number of rows."""
        return sum(self.record_rows)


class Split(pydantic.BaseModel):
    """The shards of the training or validation rows."""

    shards: list[Shard]

    @functools.cached_property
    def rows(self) -> int:
        """The number of rows."""
        return sum(shard.rows for shard in self.shards)

    @property
    def weight(self) -> float:
        """The rows' total weight."""
        return sum(shard.weight for shard in self.shards)

    @property
    def positive_rate(self) -> float:
        """The weighted fraction of positives."""
        return sum(shard.positive_weight for shard in self.shards) / self.weight


class Manifest(StoredDocument):
    """Everything that training needs to know about a run's records."""

    format_version: int = 2
    data_schema: Schema = pydantic.Field(alias="schema")
    field_sizes: list[int]
    rows: RowCounts
    splits: dict[str, Split]
    # The splits whose tokens the vocabularies were counted on. The model trains on all of them.
    vocabulary_splits: list[str] = [TRAIN]
    # Identifies the schema and the input files that the records were made from.
    fingerprint: str = ""
    # The mean weight of one impression of aggregated rows, or of a mature row of a delayed label.
    impression_weight: float | None = None
    # The decimal mark that was detected in the training files.
    decimal: str | None = None
    # For a delayed label, the distribution that the records were corrected by.
    delays: DelayDistribution | None = None
    # The tables of any joins and aggregates, by name.
    tables: dict[str, TableStatistics] | None = None


class ModelInfo(StoredDocument):
    """The metadata that is stored beside a SavedModel's graph.

    Attributes:
        input_names: The name of each raw column in the signatures.
        pairs: The pairs of fields, by index, that the model has vectors for.
        metrics: The contents of the run's metrics file.
        references: The reference value of each `training_only` column.
        decimal: The decimal mark that was detected in the training files.
        label_scale: The task's statistics of the training labels.
        tables: The tables of any joins and aggregates, by name.
    """

    data_schema: Schema = pydantic.Field(alias="schema")
    input_names: dict[str, str]
    field_sizes: list[int]
    pairs: list[tuple[int, int]]
    settings: Settings
    metrics: dict[str, Any]
    references: dict[str, str | float] = pydantic.Field(default_factory=dict)
    decimal: str | None = None
    label_scale: tuple[float, ...] | None = None
    tables: dict[str, TableStatistics] | None = None

    @functools.cached_property
    def request_names(self) -> dict[str, str]:
        """`input_names`, and the names of the joined columns, which a request may supply."""
        return self.data_schema.request_names | self.input_names
