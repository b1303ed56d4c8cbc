"""Reports the progress of long-running work, in the log or as a progress bar."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

_LOG_INTERVAL_SECONDS = 5.0
_PACKAGES = ("ffm_model", "pipelines")

_log = logging.getLogger(__name__)


class _ProgressCounter:
    """Counts the rows that this process has handled in its current activity."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar: Any = None
        self.start("Working")

    def start(self, activity: str, total_row_count: int | None = None) -> None:
        """Resets the count, and sets the activity's name and, if it is known, its size."""
        self._activity = activity
        self._row_count = 0
        self._last_log_time = time.monotonic()
        if (bar := self._bar) is not None:
            bar.total = total_row_count
            bar.set_description_str(activity, refresh=False)
            bar.reset()

    def add(self, row_count: int) -> None:
        """Adds to the count, and advances the bar or else logs the total every few seconds."""
        with self._lock:
            self._row_count += row_count
            if (bar := self._bar) is not None:
                bar.update(row_count)
            elif time.monotonic() - self._last_log_time >= _LOG_INTERVAL_SECONDS:
                self._last_log_time = time.monotonic()
                _log.info("  %s: %s rows so far", self._activity, f"{self._row_count:,}")

    @contextlib.contextmanager
    def show_bar(self, log_level: int) -> Iterator[None]:
        """Draws a bar on stderr within the block, below the log from `log_level` up."""
        # Unlike `tqdm.auto`, the text bar works in a notebook that has no ipywidgets.
        from tqdm import tqdm

        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(tqdm(desc="Starting", unit=" rows", unit_scale=True))
            for package in _PACKAGES:
                stack.enter_context(
                    _print_log(logging.getLogger(package), _BarHandler(bar), log_level)
                )
            self._bar = bar
            try:
                yield
            finally:
                self._bar = None


class _BarHandler(logging.Handler):
    """Prints each record above a progress bar."""

    def __init__(self, bar: Any) -> None:
        super().__init__()
        self._bar = bar

    def emit(self, record: logging.LogRecord) -> None:
        self._bar.write(self.format(record), file=sys.stderr)


@contextlib.contextmanager
def _print_log(logger: logging.Logger, handler: logging.Handler, level: int) -> Iterator[None]:
    """Sends a logger's records from `level` up to `handler`, and not to the root logger."""
    previous_level = logger.level
    propagates = logger.propagate
    logger.setLevel(level)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
        logger.propagate = propagates


progress = _ProgressCounter()
