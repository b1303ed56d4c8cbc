"""Lists the files of the rolling window."""

import dataclasses
import datetime
import logging
import posixpath

from ffm_model.config.errors import BadDay
from ffm_model.config.retraining import RetrainingConfig
from ffm_model.config.version import FileStamps
from pipelines.readers.delta import DeltaFile
from pipelines.readers.listing import list_files
from pipelines.readers.sources.base import InputFile
from pipelines.retraining.waivers import DATA_ADVICE, CheckFailure, Waivers

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Window:
    """The files of each usable day, in date order.

    Attributes:
        start_date: The first date of the window, whether or not it has files.
        days: Each day's files, by their path relative to the data's root, so the data can move.
        root: The data's root.
    """

    start_date: datetime.date
    days: dict[datetime.date, dict[str, InputFile]]
    root: str = ""

    def get_name(self, path: str) -> str:
        """Returns the key of a file in `days`."""
        return posixpath.relpath(path, self.root)

    @property
    def newest_date(self) -> datetime.date:
        """The day from which the validation rows and the gate rows are held out."""
        return max(self.days)

    def get_stamps(self, date: datetime.date) -> FileStamps:
        """Returns the size and modification time of each of a day's files."""
        return {name: (file.size, file.modified) for name, file in self.days.get(date, {}).items()}


def list_window(config: RetrainingConfig, run_date: datetime.date, waivers: Waivers) -> Window:
    """Lists the window of `run_date`. An older day that is missing or unfinished is skipped.

    Raises:
        BadDay: The last day is missing or unfinished, or no day is usable.
    """
    end_date = config.get_window_end(run_date)
    dates = [end_date - datetime.timedelta(age) for age in reversed(range(config.window_days))]
    root = posixpath.dirname(config.data.partition("{date")[0])
    days = {}
    skipped_days = []
    for date in dates:
        if date in config.exclude_dates:
            continue
        day_files = list_files(config.format_pattern(date))
        failure = _check_files(config, date, day_files)
        if not failure or (failure.check == "finished" and not waivers.apply([failure])):
            days[date] = {posixpath.relpath(file.path, root): file for file in day_files}
        elif date == end_date and waivers.apply([failure]):
            advice = waivers.format_advice([failure])
            raise BadDay(f"The day {date} {failure.reason}. {DATA_ADVICE} {advice}")
        else:
            skipped_days.append((date, failure.reason))
    if not days:
        raise BadDay(f"None of the {config.window_days} days up to {end_date} can be used.")
    for date, reason in skipped_days:
        _log.warning("The day %s %s, so it is skipped.", date, reason)
    return Window(dates[0], days, root)


def list_usable_files(config: RetrainingConfig, date: datetime.date) -> list[InputFile]:
    """Lists the files of a day before the window, unless it is excluded or unfinished."""
    if date in config.exclude_dates:
        return []
    day_files = list_files(config.format_pattern(date))
    return [] if _check_files(config, date, day_files) else day_files


def _check_files(
    config: RetrainingConfig, date: datetime.date, day_files: list[InputFile]
) -> CheckFailure | None:
    if not day_files:
        return CheckFailure("present", f"is missing: no file matches {config.format_pattern(date)}")
    if not any(file.size for file in day_files):
        return CheckFailure("present", "is empty")
    # A Delta table lists only committed files, and has no markers.
    if config.require_success and not isinstance(day_files[0], DeltaFile):
        for directory in sorted({posixpath.dirname(file.path) for file in day_files}):
            if not list_files(posixpath.join(directory, "_SUCCESS")):
                return CheckFailure(
                    "finished", f"is unfinished: {directory} has no _SUCCESS marker"
                )
    return None
