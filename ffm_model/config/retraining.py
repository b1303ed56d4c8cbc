"""The configuration of `ffm retrain`."""

import datetime
import re

import pydantic

from ffm_model.config.base import Config
from ffm_model.config.settings import Settings

_DATE_PLACEHOLDER = re.compile(r"\{date(?::([^}]+))?\}")


def has_date_placeholder(pattern: str) -> bool:
    """Whether a path or pattern has `{date}`, with or without a format."""
    return bool(_DATE_PLACEHOLDER.search(pattern))


def format_date_pattern(pattern: str, date: datetime.date) -> str:
    """Replaces each `{date}` in a path or pattern."""
    return _DATE_PLACEHOLDER.sub(lambda match: format(date, match[1] or "%Y-%m-%d"), pattern)


class GateConfig(Config):
    """The thresholds of the data checks and the gate. Sampling error is allowed in addition."""

    min_day_share: float = pydantic.Field(0.6, ge=0, le=1)
    max_field_shift: float = pydantic.Field(0.15, gt=0)
    max_skill_loss: float = pydantic.Field(0.2, gt=0)
    max_rate_shift: float = pydantic.Field(0.3, gt=0)
    max_loss_increase: float = 0.005
    max_calibration_error: float = pydantic.Field(0.1, gt=0)


class RetrainingConfig(Config):
    """What `ffm retrain` reads and where it publishes. Paths are relative to the file."""

    schema_path: str = pydantic.Field(alias="schema")
    data: str
    store: str
    window_days: int = pydantic.Field(7, ge=1, le=3660)
    label_delay_days: int = pydantic.Field(0, ge=0, le=3660)
    exclude_dates: tuple[datetime.date, ...] = ()
    require_success: bool = False
    rebuild_every_days: int = pydantic.Field(7, ge=1)
    holdout: float | None = pydantic.Field(None, gt=0, lt=1)
    keep_versions: int = pydantic.Field(7, ge=1)
    onnx: bool = False
    settings: Settings = pydantic.Field(default_factory=Settings)
    settings_file: str | None = None
    gate: GateConfig = pydantic.Field(default_factory=GateConfig)

    @pydantic.field_validator("data")
    @classmethod
    def _check_data(cls, pattern: str) -> str:
        if not has_date_placeholder(pattern):
            raise ValueError(f"{pattern!r} must contain {{date}}, as in logs/{{date}}/*.csv.")
        return pattern

    def get_window_end(self, run_date: datetime.date) -> datetime.date:
        """Returns the last day whose labels are complete on `run_date`."""
        return run_date - datetime.timedelta(self.label_delay_days)

    def format_pattern(self, date: datetime.date) -> str:
        """Returns the glob pattern of one day's files."""
        return format_date_pattern(self.data, date)
