"""The sections of a schema besides its fields, each of which is validated on its own."""

import codecs
import os
import re
import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from ffm_model.config.base import Config
from ffm_model.config.fields import (
    KeyColumns,
)
from ffm_model.config.tables import FrameReference
from ffm_model.config.time_format import EPOCH_UNITS, compile_format


class Label(Config):
    """The column to predict: one outcome a row or, with `impressions`, a count of clicks.

    A delayed label names the column with each conversion's `event_time`. A conversion counts if
    it arrives within `attribution_days` of its row's time.
    """

    column: str = ""
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    impressions: str | None = None
    soft: bool = False
    event_time: str | None = pydantic.Field(None, min_length=1)
    attribution_days: float | None = pydantic.Field(None, gt=0, le=3660)

    shorthand = "column"

    @pydantic.field_validator("positive", "negative", mode="before", json_schema_input_type=Any)
    @classmethod
    def _convert_to_strings(cls, raw_value: Any) -> list[str | None]:
        values = raw_value if isinstance(raw_value, list | tuple) else [raw_value]
        return [None if value is None else str(value) for value in values]

    @pydantic.model_validator(mode="after")
    def _check_values(self) -> Self:
        if bool(self.positive) != bool(self.negative):
            raise ValueError("list both positive and negative values, so that none is guessed.")
        if overlap := set(map(normalize_name, self.positive)) & set(
            map(normalize_name, self.negative)
        ):
            raise ValueError(f"{sorted(overlap)} cannot be both positive and negative.")
        if self.positive and self.impressions:
            raise ValueError("with impressions the label is a count. Remove positive and negative.")
        if self.soft and (self.positive or self.impressions):
            raise ValueError("a soft label is a number from 0 to 1. Remove its other settings.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_delay(self) -> Self:
        if (self.event_time is None) != (self.attribution_days is None):
            raise ValueError("a delayed label needs both event_time and attribution_days.")
        if self.event_time and (self.soft or self.impressions):
            raise ValueError(
                "event_time needs one outcome a row, so it cannot go with soft or impressions."
            )
        return self


class Time(Config):
    """The column that has each row's timestamp."""

    column: str = pydantic.Field(min_length=1)
    format: str | None = None

    shorthand = "column"

    @pydantic.field_validator("format")
    @classmethod
    def _check_format(cls, time_format: str | None) -> str | None:
        if time_format is not None and time_format not in EPOCH_UNITS:
            compile_format(time_format)
        return time_format


class Input(Config):
    """The format of the input files, where it cannot be detected."""

    format: Literal["csv", "jsonl", "parquet", "avro", "tfrecord", "libffm", "libsvm"] | None = None
    delimiter: str | None = None
    columns: tuple[str, ...] | None = pydantic.Field(None, min_length=1)
    encoding: str = "utf-8"
    decimal: Literal[".", ","] | None = None
    quotes: bool = True
    backslash: bool = False
    multiline: bool = False

    def get_ignored_settings(self) -> dict[str, str]:
        if self.format not in (None, "csv"):
            used_names = {"format", "encoding"} if self.format == "jsonl" else {"format"}
            names = set(Input.model_fields) - used_names
            return dict.fromkeys(names, f"the format is {self.format}")
        if not self.quotes:
            return dict.fromkeys(("backslash", "multiline"), "quotes are off")
        return {}

    @pydantic.field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter is not None and not re.fullmatch(r'[^\0\r\n"]+', delimiter):
            raise ValueError(
                f"{delimiter!r} must be one or more characters, with no quote or line break."
            )
        return delimiter

    @pydantic.field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str) -> str:
        try:
            "".encode(encoding)  # Rejects codecs that are not text encodings, such as base64.
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding. Try cp1252 or utf-16.") from None


class NegativeSampling(Config):
    """The fraction of negative rows to keep, or that the files have `already` kept."""

    rate: float = pydantic.Field(gt=0, le=1)
    already: bool = False

    shorthand = "rate"


class Derive(Config):
    """A user's function that computes more columns from the raw ones.

    Attributes:
        function: `FILE.py:NAME`.
        inputs: The raw columns that it reads, and their types.
    """

    function: str = pydantic.Field(min_length=1)
    inputs: dict[str, Literal["text", "number"]] = pydantic.Field(default_factory=dict)
    # Set by tracing: each derived column that a field reads, and the inputs that it depends on.
    outputs: dict[str, tuple[str, ...]] = pydantic.Field(default_factory=dict)
    # Set by tracing: the TensorFlow graph and a digest of the source file, in place of the code.
    graph: str | None = None

    shorthand = "function"
    internal = ("outputs", "graph")


def _parse_table_path(raw_value: Any) -> str | FrameReference:
    if isinstance(raw_value, FrameReference):
        return raw_value
    if isinstance(raw_value, str | os.PathLike) and os.fspath(raw_value):
        return str(os.fspath(raw_value))
    if isinstance(raw_value, Mapping) or hasattr(raw_value, "columns"):
        return FrameReference(raw_value)
    raise ValueError(f"expected a path, a pattern or a frame, not {raw_value!r:.60}.")


class Join(Config):
    """A side table. Fields read its columns as `NAME.COLUMN`.

    Attributes:
        path: A path, pattern or directory; or a frame. In retraining, it may hold `{date}`.
        key: The columns of the rows that select a row of the table.
        table_key: The table's names for those columns, if they differ.
        input: The format of the table's files, where it cannot be detected.
    """

    path: Annotated[
        str | FrameReference,
        pydantic.PlainValidator(_parse_table_path, json_schema_input_type=str),
        pydantic.PlainSerializer(lambda path: str(path), return_type=str),
    ]
    key: KeyColumns
    table_key: KeyColumns | None = None
    input: Input = pydantic.Field(default_factory=Input)

    @pydantic.model_validator(mode="after")
    def _check_table_key(self) -> Self:
        if self.table_key and len(self.table_key) != len(self.key):
            raise ValueError(f"table_key must name as many columns as key, {list(self.key)}.")
        return self


def normalize_name(name: str) -> str:
    """Normalizes a column name or a label for comparison: NFKC, trimmed and case-folded."""
    return unicodedata.normalize("NFKC", name).strip().casefold()
