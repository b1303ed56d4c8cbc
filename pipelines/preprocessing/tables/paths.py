"""Lists the files of a join. Unlike the rest of this package, it does not import Polars."""

from ffm_model.config.errors import FfmError
from ffm_model.config.retraining import has_date_placeholder
from ffm_model.config.schema import Schema
from pipelines.readers.listing import list_files
from pipelines.readers.sources.base import InputFile


def match_join_files(schema: Schema, name: str) -> list[InputFile]:
    """Lists the files of a join, or raises an error that names it."""
    path = schema.joins[name].path
    if not isinstance(path, str):
        raise FfmError(
            f"Join {name!r} is a frame, which only fit and preprocess take. Give a path."
        )
    if has_date_placeholder(path):
        raise FfmError(f"The path of join {name!r} has {{date}}, which only retrain can fill in.")
    if not (matches := list_files(path)):
        raise FfmError(f"No file matches {path!r}, the path of join {name!r}. Check it.")
    return matches
