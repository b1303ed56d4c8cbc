"""Displays a training report in a notebook."""

import html
import zlib
from pathlib import Path

from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError
from ffm_model.config.manifest import REPORT_FILE, RUNS_DIR
from ffm_model.storage import files
from ffm_model.storage.versions import list_versions


class Report:
    """An HTML report, which a notebook displays inline."""

    def __init__(self, page: bytes) -> None:
        # Most of a page is Plotly's script, and an estimator is pickled with its report.
        self._compressed_page = zlib.compress(page, 1)

    @property
    def html(self) -> str:
        """The complete page."""
        return zlib.decompress(self._compressed_page).decode()

    def save(self, path: PathLike) -> None:
        """Writes the page to a local file."""
        Path(path).write_bytes(self.html.encode())

    def _repr_html_(self) -> str:
        """The sandbox separates the page's styles and scripts from the notebook's."""
        return (
            '<iframe sandbox="allow-scripts" style="width: 100%; height: 800px; border: 0; '
            f'background: white" srcdoc="{html.escape(self.html)}"></iframe>'
        )

    def __repr__(self) -> str:
        return "<Report: display it in a notebook, or call save(path)>"


def read_report(run: PathLike) -> Report:
    """Returns the report of a run, or of a store's served version.

    Example:
        >>> read_report("run")
    """
    run = files.normalize(run)
    path = files.join(run, REPORT_FILE)
    if versions := list_versions(run):
        path = files.join(run, RUNS_DIR, str(versions[-1]), REPORT_FILE)
    if not files.exists(path):
        raise FfmError(f"{run} has no {REPORT_FILE}. Pass a trained run or a store.")
    return Report(files.read(path))
