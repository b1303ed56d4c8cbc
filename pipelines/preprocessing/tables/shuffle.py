"""Shuffles frames through scratch files, so that only references pass through the runner.

A runner may hold every element of a GroupByKey in memory, as the local one does.
"""

import io
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import polars as pl

from ffm_model.config.tables import KEY_COLUMN
from ffm_model.storage import files


class Segment(NamedTuple):
    """A byte range of a scratch file that holds one frame."""

    path: str
    offset: int
    size: int

    def read(self) -> pl.DataFrame:
        """Reads the frame."""
        with files.report_errors(f"read {self.path}"), files.open_file(self.path) as file:
            file.seek(self.offset)
            return pl.read_ipc_stream(io.BytesIO(file.read(self.size)))


def write_segments[Key: Hashable](
    path: str, frames: Mapping[Key, pl.DataFrame]
) -> dict[Key, Segment]:
    """Writes frames to one file, and returns where each is."""
    segments = {}
    with files.stage_file(path) as local_path, open(local_path, "wb") as file:
        for key, frame in frames.items():
            buffer = io.BytesIO()
            # A string view would keep the whole buffer that its frame was split from.
            frame.write_ipc_stream(buffer, compat_level=pl.CompatLevel.oldest())
            segments[key] = Segment(path, file.tell(), buffer.tell())
            file.write(buffer.getbuffer())
    return segments


def read_segments(segments: Iterable[Segment], schema: pl.Schema) -> pl.DataFrame:
    """Concatenates any number of frames that have `schema`."""
    return pl.concat([schema.to_frame(), *(segment.read() for segment in segments)], rechunk=True)


def split_frame(frame: pl.DataFrame, index: pl.Expr) -> dict[int, pl.DataFrame]:
    """Returns the rows for each value of an integer expression."""
    frames = frame.with_columns(_index=index).partition_by(
        "_index", include_key=False, as_dict=True
    )
    return {value: rows for (value,), rows in frames.items()}


def partition_by_key(frame: pl.DataFrame, partition_count: int) -> dict[int, pl.DataFrame]:
    """Splits rows by a hash of their key."""
    return split_frame(frame, pl.col(KEY_COLUMN).hash() % partition_count)
