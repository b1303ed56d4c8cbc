"""Builds a run's results in a staging directory, and publishes them only when they are complete.

Publishing first writes a journal of the entries to replace. If the process is killed after that,
the next command on the run replays the journal.
"""

import contextlib
import logging
from collections.abc import Collection, Iterator

from ffm_model.config import manifest
from ffm_model.config.base import PathLike
from ffm_model.config.errors import FfmError, MachineError
from ffm_model.storage import files, locking

_STAGING_PREFIX = ".unfinished-"
# Its first line is the task's name, and each other line is an entry to publish.
_JOURNAL_FILE = ".ready"
# A directory that contains any of these was written by ffm.
_RUN_MARKERS = (
    manifest.MANIFEST_FILE,
    f"{manifest.MODEL_DIR}/{manifest.MODEL_INFO_FILE}",
    _JOURNAL_FILE,
)

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def stage_results(run: PathLike, task: str) -> Iterator[str]:
    """Locks `run`, and yields a staging directory whose entries replace its own on success.

    The same `task` resumes from what an interrupted block left in the staging directory. Entries
    whose names start with a dot are not published.
    """
    run = files.make_directory(files.normalize_model_path(run))
    with locking.lock_directory(run) as confirm_lock:
        _check_no_foreign_files(run)
        _replay_journal(run)  # A previous command may have been killed while it published.
        staging_directory = files.make_directory(get_staging_directory(run, task))
        with remove_on_input_error(staging_directory):
            yield staging_directory
        names = _list_entries_to_publish(run, staging_directory)
        confirm_lock()
        files.write(files.join(run, _JOURNAL_FILE), "\n".join([task, *names]).encode())
        _replay_journal(run)


def create_staging_directory(run: str, task: str) -> str:
    """Creates the directory that `stage_results` will yield, for a pipeline that writes earlier."""
    _check_no_foreign_files(files.make_directory(run))
    return files.make_directory(get_staging_directory(run, task))


@contextlib.contextmanager
def remove_on_input_error(directory: str) -> Iterator[str]:
    """Yields a staging directory, and removes it if the block fails because of invalid input.

    After any other failure it is kept, so that a rerun can resume.
    """
    try:
        yield directory
    except MachineError:
        raise
    except FfmError:
        files.remove(directory)
        raise


def clear_staging_directory(staging_directory: str, keep: Collection[str] = ()) -> None:
    """Removes the results of an interrupted task, except its checkpoints and those in `keep`."""
    for name in files.list_directory(staging_directory):
        is_kept = name in keep or name.startswith(".")
        if name.startswith(files.SCRATCH_PREFIX) or not is_kept:
            files.remove(files.join(staging_directory, name))


def get_staging_directory(run: str, task: str) -> str:
    """Returns the directory that `stage_results` yields, without creating it."""
    return files.join(run, _STAGING_PREFIX + task)


def _list_entries_to_publish(run: str, staging_directory: str) -> list[str]:
    names = [name for name in files.list_directory(staging_directory) if not name.startswith(".")]
    if manifest.RECORDS_DIR in names and _would_become_stale(run, names):
        names.append(manifest.PREVIOUS_DIR)
    # The records are published first, so that their absence shows that publishing has begun.
    return sorted(names, key=lambda name: name != manifest.RECORDS_DIR)


def _replay_journal(run: str) -> None:
    """Publishes the entries that the journal lists, if there is one. It is idempotent."""
    journal_path = files.join(run, _JOURNAL_FILE)
    if not files.exists(journal_path):
        return
    task, *names = files.read(journal_path).decode().splitlines()
    staging_directory = get_staging_directory(run, task)
    if manifest.PREVIOUS_DIR in names and files.exists(files.join(staging_directory, names[0])):
        _archive_trained_entries(run, files.join(staging_directory, manifest.PREVIOUS_DIR))
    for name in names:
        staged_path = files.join(staging_directory, name)
        if files.exists(staged_path):
            backup_path = files.join(staging_directory, f".old-{name}")
            files.replace(staged_path, files.join(run, name), backup_path)
    files.remove(journal_path)
    files.remove(staging_directory)


def _would_become_stale(run: str, new_names: Collection[str]) -> bool:
    """Whether the run has a model or tuning results that `new_names` do not replace."""
    names = (manifest.MODEL_DIR, manifest.TUNING_FILE)
    return any(files.exists(files.join(run, name)) for name in names if name not in new_names)


def _archive_trained_entries(run: str, archive_directory: str) -> None:
    """Moves what was trained or tuned on the run's records to `archive_directory`."""
    files.make_directory(archive_directory)
    for name in set(files.list_directory(run)).intersection(manifest.TRAINED_ENTRIES):
        files.remove(files.join(archive_directory, name))
        files.move(files.join(run, name), files.join(archive_directory, name))
    _log.info(
        "What was trained or tuned on the earlier records is now in %s.",
        files.join(run, manifest.PREVIOUS_DIR),
    )


def _check_no_foreign_files(run: str) -> None:
    """Raises if publishing could replace a file that ffm did not write."""
    previous_directory = files.join(run, manifest.PREVIOUS_DIR)
    previous_names = set(files.list_directory(previous_directory))
    is_archive = previous_names and previous_names <= set(manifest.TRAINED_ENTRIES)
    if files.exists(previous_directory) and not is_archive:
        raise _make_foreign_file_error(previous_directory)
    if any(files.exists(files.join(run, marker)) for marker in _RUN_MARKERS):
        return
    for name in set(manifest.RUN_ENTRIES).intersection(files.list_directory(run)):
        path = files.join(run, name)
        # A failed run leaves only its rejected rows.
        if name != manifest.REJECTED_DIR or set(files.list_directory(path)) != {
            manifest.FAILED_DIR
        }:
            raise _make_foreign_file_error(path)


def _make_foreign_file_error(path: str) -> FfmError:
    return FfmError(
        f"{path} was not written by ffm, and a run would replace it. Move it, or choose another "
        "output directory."
    )
