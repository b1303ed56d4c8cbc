"""Remembers the days that failed validation, so that no later run trains on one unchecked.

A later run draws another sample and has other days to compare with, so the same check might pass.
A day's failures therefore stand until they are waived, or until its files, the schema or the
thresholds change, and then it is validated afresh.
"""

import datetime
from collections.abc import Iterable, Sequence

from ffm_model.config.manifest import StoredDocument
from ffm_model.storage import files
from pipelines.retraining.waivers import CheckFailure


class _Entry(StoredDocument):
    fingerprint: str
    failures: list[tuple[str, str]]


class Quarantine:
    """A directory that has one JSON file for each failed day."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def list_dates(self) -> list[datetime.date]:
        """Returns the quarantined days."""
        names = [name for name in files.list_directory(self._directory) if name.endswith(".json")]
        return [datetime.date.fromisoformat(name.removesuffix(".json")) for name in names]

    def read_failures(self, date: datetime.date, fingerprint: str) -> list[CheckFailure]:
        """Returns a day's failures, if they were recorded for the inputs with this fingerprint."""
        path = self._get_path(date)
        if not files.exists(path):
            return []
        entry = _Entry.from_json(files.read(path), path)
        if entry.fingerprint != fingerprint:
            return []
        return [CheckFailure(*failure) for failure in entry.failures]

    def add(self, date: datetime.date, fingerprint: str, failures: Sequence[CheckFailure]) -> None:
        """Records a day's failures."""
        files.make_directory(self._directory)
        entry = _Entry(fingerprint=fingerprint, failures=list(failures))
        files.write(self._get_path(date), entry.to_json())

    def release(self, dates: Iterable[datetime.date]) -> None:
        """Forgets the days that a published version was trained on."""
        for date in set(dates).intersection(self.list_dates()):
            files.remove(self._get_path(date))

    def _get_path(self, date: datetime.date) -> str:
        return files.join(self._directory, f"{date}.json")
