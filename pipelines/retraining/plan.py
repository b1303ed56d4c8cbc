"""Decides which files a run reads and which models it trains, before any row is read."""

import dataclasses
import datetime
import functools
from collections.abc import Sequence

from ffm_model.config.base import fingerprint
from ffm_model.config.manifest import ModelInfo
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.schema import Schema
from ffm_model.config.settings import Settings
from ffm_model.config.tables import Table
from ffm_model.config.version import Partition, Version, WarmStartGap
from pipelines.readers.sources.base import InputFile
from pipelines.retraining.window import Window

FilesByDate = dict[datetime.date, list[InputFile]]

# The candidates that a run can train.
COLD, WARM, PREVIOUS_CONFIG = "cold", "warm", "previous_config"

# A cold start is cheap up to this value of rows * (fields ** 2 + _ROW_COST): 4 million rows of a
# few fields, or 1 million rows of 39.
MAX_CHEAP_COST = 2_000_000_000
_ROW_COST = 500
_TARGET_WARM_START_GAP = 0.005
# A warm start on large data is one epoch. It lags a cold start that needs more epochs than this.
_MAX_EPOCHS_FOR_WARM_START = 3

_DEFAULT_HOLDOUT = 0.1
# A small day holds out more, up to a row count or a fraction. A config change needs more evidence.
_HOLDOUT_TARGET = (2_000, 0.3)
_CONFIG_CHANGE_HOLDOUT_TARGET = (40_000, 0.5)
_MAX_HOLDOUT_ROWS = 400_000


@dataclasses.dataclass(frozen=True)
class Champion:
    """The served version.

    Attributes:
        record: Its version record.
        info: Its model's metadata.
        has_checkpoint: Whether a warm start can continue from it.
        fits_in_memory: Whether its model can be loaded for scoring.
    """

    record: Version
    info: ModelInfo
    has_checkpoint: bool = True
    fits_in_memory: bool = True


@dataclasses.dataclass(frozen=True)
class PlanSummary:
    """What a run would do.

    Attributes:
        date: The newest day of the window.
        champion: The served version.
        candidates: The models to train: `cold`, `warm` or `previous_config`. None if there is
            nothing to publish.
        reason: Why.
        days: For each day of the window, the number of its `files`, of the `new_files` that the
            champion was not trained on, and of the `files_to_read`.
    """

    date: datetime.date
    champion: int | None
    candidates: Sequence[str]
    reason: str
    days: dict[datetime.date, dict[str, int]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The inputs of a run, and the decisions that follow from them.

    Attributes:
        warm_start_fits: False once a warm start has run out of memory.
    """

    config: RetrainingConfig
    schema: Schema
    settings: Settings
    window: Window
    champion: Champion | None = None
    warm_start_fits: bool = True

    @property
    def skip_reason(self) -> str | None:
        """Why there is nothing to publish, or None if there is something."""
        if not self.champion:
            return None
        record = self.champion.record
        if self.window.newest_date < record.latest_date:
            return f"the store is at {record.latest_date}, after {self.window.newest_date}"
        if self.compute_fingerprint(self.schema, self.settings) == record.latest_inputs:
            return f"a version was already published from these files of {record.latest_date}"
        if not self.config_change and not self.has_data_changes:
            return "the champion was trained on every file"
        return None

    @property
    def candidate_names(self) -> tuple[str, ...]:
        """The models to train: the challenger, then any baseline."""
        if self.config_change:
            return COLD, PREVIOUS_CONFIG
        if self._warm_start_obstacle:
            return (COLD,)
        if self.rebuild_reason or self._is_cold_start_cheap:
            return COLD, WARM
        return (WARM,)

    @property
    def reason(self) -> str:
        """Why the challenger starts cold or warm."""
        if self.rebuild_reason:
            return self.rebuild_reason
        if self._is_cold_start_cheap:
            return "a cold start is cheap on this window"
        return (
            f"it continues from its parent, with a rebuild every {self.rebuild_interval_days} days"
        )

    @functools.cached_property
    def rebuild_reason(self) -> str | None:
        """Why a cold start is due whatever it costs, or None if none is due."""
        if not self.champion:
            return self._warm_start_obstacle
        record = self.champion.record
        if self.config_change:
            return self.config_change
        if self.retracted_dates:
            return f"files of {self.retracted_dates[0]} have been corrected, removed or excluded"
        if self._warm_start_obstacle:
            return self._warm_start_obstacle
        if record.owed_rebuild:
            return record.owed_rebuild
        if self.age_days >= self.config.rebuild_every_days:
            return f"the last rebuild was for {record.rebuilt}"
        if self._is_cold_start_cheap or self.age_days < self.rebuild_interval_days:
            return None
        if record.warm_start_gap:
            return (
                f"the last rebuild was for {record.rebuilt}, and the warm-start gap was "
                f"{record.warm_start_gap.gap:+.1%} after {record.warm_start_gap.age_days} days"
            )
        return "the last rebuild needed many epochs, and the warm-start gap is not yet measured"

    @property
    def age_days(self) -> int:
        """The days since the cold start that the champion descends from."""
        assert self.champion
        return (self.window.newest_date - self.champion.record.rebuilt).days

    @property
    def rebuild_interval_days(self) -> int:
        """The days between cold starts, where they are not cheap."""
        assert self.champion
        return choose_rebuild_interval(
            self.champion.record.warm_start_gap,
            self.champion.info.metrics["best"]["epoch"],
            self.config.rebuild_every_days,
        )

    @functools.cached_property
    def config_change(self) -> str | None:
        """How the schema or settings differ from the champion's, or None if they do not."""
        if not self.champion:
            return None
        # Comparing the JSON also compares the order of the fields.
        if self._champion_schema.model_dump_json() != self.schema.model_dump_json():
            return "the schema has changed"
        if self._have_settings_changed:
            return "the settings have changed"
        return None

    @property
    def only_adds_fields(self) -> bool:
        """Whether the schema keeps all the champion's fields, and nothing else has changed."""
        assert self.champion
        previous = self._champion_schema.model_dump()
        current = self.schema.model_dump()
        keeps_fields = previous.pop("fields").items() <= current.pop("fields").items()
        return keeps_fields and previous == current and not self._have_settings_changed

    @functools.cached_property
    def previous_schema(self) -> Schema:
        """The champion's schema, with the current definition of each join that both have."""
        assert self.champion
        schema = self.champion.info.data_schema
        joins = {name: self.schema.joins.get(name, join) for name, join in schema.joins.items()}
        return schema.replace(joins=joins) if joins else schema

    @functools.cached_property
    def tables(self) -> dict[Table, Schema]:
        """Maps each table of the schema, and then each other one of the champion, to its schema."""
        tables = dict.fromkeys(self.schema.tables, self.schema)
        for table in self.previous_schema.tables if self.champion else ():
            tables.setdefault(table, self.previous_schema)
        return tables

    @functools.cached_property
    def champion_settings(self) -> Settings:
        """The champion's settings, of which only the explicit ones count as set."""
        assert self.champion
        record = self.champion.record
        if record.explicit_settings is not None:
            return Settings(**record.settings.model_dump(include=set(record.explicit_settings)))
        # An older record does not say. A default counts as set if it is set now, and was used.
        used_values = self.champion.info.settings.model_dump()
        names = set(record.settings.model_dump(exclude_defaults=True))
        for name, value in self.settings.model_dump(exclude_unset=True).items():
            if used_values[name] == value:
                names.add(name)
        return Settings(**record.settings.model_dump(include=names))

    @property
    def can_score_champion(self) -> bool:
        """Whether the champion can score the new rows, for the data checks and the gate."""
        if not self.champion or not self.champion.fits_in_memory:
            return False
        previous = self.champion.info.data_schema
        # Under another attribution window, or none, the champion predicts another rate.
        has_same_window = previous.label.attribution_days == self.schema.label.attribution_days
        return previous.objective == self.schema.objective and has_same_window

    @property
    def is_new_day(self) -> bool:
        """Whether the newest day is later than every day that the champion was trained on."""
        return bool(self.champion and self.window.newest_date > self.champion.record.date)

    @property
    def has_data_changes(self) -> bool:
        """Whether files have been added or retracted since the champion was trained."""
        return bool(self.new_files or self.retracted_dates)

    @functools.cached_property
    def new_files(self) -> FilesByDate:
        """The files that the champion was not trained on, and all those of a rewritten day."""
        partitions = self.champion.record.days if self.champion else {}
        new_files: FilesByDate = {}
        for date, day_files in self.window.days.items():
            trained_stamps = partitions[date].files if date in partitions else {}
            for name, stamp in self.window.get_stamps(date).items():
                if trained_stamps.get(name) != stamp or date in self.rewritten_partitions:
                    new_files.setdefault(date, []).append(day_files[name])
        return new_files

    @functools.cached_property
    def rewritten_partitions(self) -> dict[datetime.date, Partition]:
        """The champion's partitions whose files have been replaced, if the label is delayed."""
        if not self.champion or not self.schema.label.event_time:
            return {}
        rewritten = {}
        for date, partition in self.champion.record.days.items():
            trained_files = partition.files.items()
            current_files = self.window.get_stamps(date).items()
            only_adds_or_removes = trained_files <= current_files or current_files <= trained_files
            if partition.observation and not only_adds_or_removes:
                rewritten[date] = partition
        return rewritten

    @functools.cached_property
    def retracted_dates(self) -> list[datetime.date]:
        """The days with a file that the champion was trained on, and that has changed or gone."""
        partitions = self.champion.record.days if self.champion else {}
        return [
            date
            for date, partition in partitions.items()
            if date >= self.window.start_date or date in self.config.exclude_dates
            if not partition.files.items() <= self.window.get_stamps(date).items()
            if date not in self.rewritten_partitions
        ]

    @property
    def reads_window(self) -> bool:
        """Whether the run reads every file of the window, or only the new ones."""
        return COLD in self.candidate_names

    @property
    def files_to_read(self) -> FilesByDate:
        """The files that the candidates need."""
        if self.reads_window:
            return {date: list(day_files.values()) for date, day_files in self.window.days.items()}
        return self.new_files

    def choose_holdout_fraction(self, day_size: float) -> float:
        """Returns the fraction of the newest day to hold out, given its rows or impressions."""
        fraction = self._explicit_holdout
        if fraction is None:
            target = _CONFIG_CHANGE_HOLDOUT_TARGET if self.config_change else _HOLDOUT_TARGET
            target_rows, max_fraction = target
            fraction = min(max(_DEFAULT_HOLDOUT, target_rows / day_size), max_fraction)
        return min(fraction, _MAX_HOLDOUT_ROWS / day_size)

    def compute_fingerprint(self, schema: Schema, settings: Settings) -> str:
        """Identifies the inputs of a model with this schema and these settings."""
        return fingerprint(self._stamps, schema, settings.without_machine_settings())

    @functools.cached_property
    def records_fingerprint(self) -> str:
        """Identifies the inputs of the run's records, which exclude the training settings."""
        parent = None
        if self.champion:
            parent = self.champion.record.version, self.champion.record.latest_inputs
        return fingerprint(
            self._stamps, self.schema, self._explicit_holdout, parent, self.candidate_names
        )

    def summarize(self) -> PlanSummary:
        """Returns what `--dry-run` prints."""
        files_to_read = {} if self.skip_reason else self.files_to_read
        return PlanSummary(
            date=self.window.newest_date,
            champion=self.champion.record.version if self.champion else None,
            candidates=() if self.skip_reason else self.candidate_names,
            reason=self.skip_reason or self.reason,
            days={
                date: {
                    "files": len(day_files),
                    "new_files": len(self.new_files.get(date, ())),
                    "files_to_read": len(files_to_read.get(date, ())),
                }
                for date, day_files in self.window.days.items()
            },
        )

    @property
    def _champion_schema(self) -> Schema:
        """Has the current paths of joins, since their files can move as the data's can."""
        assert self.champion
        paths = {name: join.path for name, join in self.schema.joins.items()}
        return self.champion.info.data_schema.replace_join_paths(paths)

    @property
    def _stamps(self) -> dict[str, object]:
        return {str(date): self.window.get_stamps(date) for date in self.window.days}

    @property
    def _explicit_holdout(self) -> float | None:
        if self.config.holdout is None and "holdout" in self.schema.model_fields_set:
            return self.schema.holdout
        return self.config.holdout

    @property
    def _have_settings_changed(self) -> bool:
        previous = fingerprint(self.champion_settings.without_machine_settings())
        return previous != fingerprint(self.settings.without_machine_settings())

    @property
    def _warm_start_obstacle(self) -> str | None:
        if not self.champion:
            return "the store is empty"
        version = self.champion.record.version
        if not self.champion.has_checkpoint:
            return f"version {version} has no checkpoint"
        if not self.champion.fits_in_memory or not self.warm_start_fits:
            return f"a warm start from version {version} does not fit in memory"
        if not self.is_new_day:  # The gate needs rows that the champion was not trained on.
            return f"files have arrived since {self.window.newest_date} was trained on"
        return None

    @functools.cached_property
    def _is_cold_start_cheap(self) -> bool:
        """Estimates the window's row count from its bytes, at the champion's rows per byte."""
        assert self.champion
        partitions = self.champion.record.days.values()
        trained_rows = sum(partition.rows for partition in partitions)
        trained_bytes = sum(size for part in partitions for size, _ in part.files.values())
        window_bytes = sum(file.size for day in self.window.days.values() for file in day.values())
        row_count = window_bytes * trained_rows / trained_bytes
        return row_count * (len(self.schema.fields) ** 2 + _ROW_COST) <= MAX_CHEAP_COST


def choose_rebuild_interval(gap: WarmStartGap | None, best_epoch: float, max_days: int) -> int:
    """Returns the days between cold starts that keep the warm-start gap near its target.

    The gap is assumed to grow linearly with the days since a cold start. The interval at most
    doubles between two measurements.

    Args:
        gap: The latest measurement, if there is one.
        best_epoch: The champion's best epoch, which stands in for a first measurement.
        max_days: The upper bound.
    """
    if gap is None:
        return 1 if best_epoch > _MAX_EPOCHS_FOR_WARM_START else max_days
    interval = 2.0 * gap.age_days
    if gap.gap > 0:
        interval = min(interval, gap.age_days * _TARGET_WARM_START_GAP / gap.gap)
    return max(1, min(int(interval), max_days))
