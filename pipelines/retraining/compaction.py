"""Recognizes the files of a Delta table that were rewritten with no change to their rows."""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any

from ffm_model.config.version import FileStamps, Version
from pipelines.readers.delta import DeltaFile, read_commits, resolve_path
from pipelines.retraining.window import Window


@dataclasses.dataclass
class _Compaction:
    """The files that one commit removed from one partition, and those that replaced them."""

    removed: set[str] = dataclasses.field(default_factory=set)
    added: FileStamps = dataclasses.field(default_factory=dict)


def apply_compactions(record: Version, window: Window) -> Version:
    """Returns `record` as if it had been trained on the compacted forms of its files.

    A compacted file that also holds untrained rows stays a change, since those cannot be told
    from the trained ones. So does a compaction that the log no longer retains.
    """
    newest_file = next(iter(window.days[window.newest_date].values()), None)
    if not isinstance(newest_file, DeltaFile):
        return record
    dates = record.days.keys() & window.days.keys()
    removed_names = {
        name for date in dates for name in record.days[date].files.keys() - window.days[date].keys()
    }
    compactions = _read_compactions(newest_file.table_path, window, removed_names)
    days = dict(record.days)
    for date in dates:
        stamps = days[date].files
        for compaction in compactions:
            if compaction.removed <= stamps.keys():
                kept = {name: stamps[name] for name in stamps.keys() - compaction.removed}
                stamps = kept | compaction.added
        days[date] = days[date].model_copy(update={"files": stamps})
    return record.model_copy(update={"days": days})


def _read_compactions(table_path: str, window: Window, names: set[str]) -> list[_Compaction]:
    """Returns the compactions since the first of the files `names` was removed, from the oldest."""
    pending_names = set(names)
    compactions: list[_Compaction] = []
    commits = read_commits(table_path)
    while pending_names and (actions := next(commits, None)):
        removals = _index_actions(actions, "remove", table_path, window)
        additions = _index_actions(actions, "add", table_path, window)
        pending_names -= removals.keys()
        if all(map(_keeps_rows, [*removals.values(), *additions.values()])):
            compactions += _group_by_partition(removals, additions)
    return compactions[::-1]


def _index_actions(
    actions: list[dict[str, Any]], action_type: str, table_path: str, window: Window
) -> dict[str, dict[str, Any]]:
    """Returns a commit's actions of one type, by their file's name in the window."""
    bodies = [action[action_type] for action in actions if action.get(action_type)]
    return {window.get_name(resolve_path(table_path, body["path"])): body for body in bodies}


def _keeps_rows(action: dict[str, Any]) -> bool:
    # Purging a deletion vector is no data change either, but its file has lost rows since it was
    # trained on. A removal need not state its partition, and then it cannot be grouped.
    has_partition = action.get("partitionValues") is not None
    return has_partition and not action["dataChange"] and not action.get("deletionVector")


def _group_by_partition(
    removals: dict[str, dict[str, Any]], additions: dict[str, dict[str, Any]]
) -> Iterable[_Compaction]:
    compactions: dict[frozenset[Any], _Compaction] = collections.defaultdict(_Compaction)
    for name, action in removals.items():
        compactions[frozenset(action["partitionValues"].items())].removed.add(name)
    for name, action in additions.items():
        stamp = (action["size"], action["modificationTime"] / 1000)
        compactions[frozenset(action["partitionValues"].items())].added[name] = stamp
    return [compaction for compaction in compactions.values() if compaction.removed]
