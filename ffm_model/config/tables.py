"""Lookup tables: the one mechanism behind joins and aggregates.

A table maps a key, which is one or more text columns, to some columns of the model. It fills them
before the transform graph. Training rows get point-in-time values, and the export holds the latest.
"""

import dataclasses
import datetime
import math
from typing import Annotated, Any

import pydantic

from ffm_model.config.base import fingerprint
from ffm_model.config.fields import Aggregation

# The stored column that has each row's key.
KEY_COLUMN = "key"
# A signature with this suffix also takes the joined columns.
WITH_JOINED_SUFFIX = "_with_joined"


@dataclasses.dataclass(frozen=True)
class Table:
    """A join's side table or, with an `aggregation`, the values of one aggregate.

    Attributes:
        name: The name of the join, or of the aggregate's field.
        key: The model's columns that select a row.
        text_columns, numeric_columns: The model's columns that the table fills.
    """

    name: str = dataclasses.field(compare=False)
    key: tuple[str, ...]
    text_columns: tuple[str, ...]
    numeric_columns: tuple[str, ...]
    aggregation: Aggregation | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the table fills."""
        return self.text_columns + self.numeric_columns

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns that training reads to fill them."""
        if self.aggregation and self.aggregation.of:
            return (*self.key, self.aggregation.of)
        return self.key

    @property
    def default_number(self) -> float:
        """The value of the numeric columns for an unknown key. That of a text column is empty."""
        return 0.0 if self.aggregation and self.aggregation.function == "count" else math.nan

    @property
    def directory_name(self) -> str:
        """Names its stored files. Equal tables of different schemas have the same one."""
        return fingerprint(self.key, self.text_columns, self.numeric_columns)[:16]


class TableStatistics(pydantic.BaseModel, frozen=True):
    """Describes an exported table.

    Attributes:
        key_count: The number of its rows.
        byte_count: Its size in the export's variables.
        unknown_count: For a join, the number of input rows whose key it lacked.
        unknown_fraction: Their fraction of the rows that had a key.
        last_date: For an aggregate, the newest day that its values include.
    """

    key_count: int
    byte_count: int
    unknown_count: int | None = None
    unknown_fraction: float | None = None
    last_date: Annotated[datetime.date, pydantic.PlainSerializer(str)] | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class FrameReference:
    """A frame in place of a path. Unlike a frame, it can be compared and printed."""

    frame: Any = dataclasses.field(repr=False)
