"""The field types of a schema."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

import pydantic

from ffm_model.config.base import Config, format_suggestion
from ffm_model.config.limits import MAX_FEATURES, MAX_LAST_VALUES

INPUT_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
# ASCII's unit separator. It separates the parts of a table's key, and the values of `last`.
UNIT_SEPARATOR = "\x1f"


def _wrap_single_name(raw_value: Any) -> Any:
    return raw_value if isinstance(raw_value, list | tuple) else [raw_value]


# One column's name, or a list of them.
KeyColumns = Annotated[
    tuple[Annotated[str, pydantic.Field(min_length=1)], ...],
    pydantic.Field(min_length=1, max_length=8),
    pydantic.BeforeValidator(_wrap_single_name, json_schema_input_type=str | list[str]),
]


class _BaseField(Config):
    input_name: str | None = pydantic.Field(None, pattern=f"^{INPUT_NAME_PATTERN}$")
    candidate: bool = False
    optional: bool = False


class _VocabularyOptions(Config):
    min_count: int = pydantic.Field(2, ge=1)
    max_size: int = pydantic.Field(1_000_000, ge=1, le=MAX_FEATURES)


class _HashingOptions(_VocabularyOptions):
    hash_buckets: int | None = pydantic.Field(None, ge=1, le=MAX_FEATURES)

    def get_ignored_settings(self) -> dict[str, str]:
        names = ("min_count", "max_size") if self.hash_buckets else ()
        return super().get_ignored_settings() | dict.fromkeys(
            names, "a hashed field has no vocabulary"
        )


class _ColumnField(_BaseField):
    column: str | None = pydantic.Field(None, min_length=1)
    training_only: bool = False

    def get_ignored_settings(self) -> dict[str, str]:
        if self.training_only:
            return dict.fromkeys(("input_name", "candidate"), "the field is not in the signature")
        return {"reference": "the field is not training_only"}


class Categorical(_HashingOptions, _ColumnField):
    """A column of tokens: one per row or, with a `separator`, several."""

    type: Literal["categorical"]
    separator: str | None = pydantic.Field(None, min_length=1)
    weighted: bool = False
    brackets: bool = False
    reference: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_options(self) -> Self:
        if self.weighted and self.separator in (None, ":"):
            raise ValueError("a weighted field holds token:weight pairs. Set the separator too.")
        if self.brackets and not self.separator:
            raise ValueError('a list in brackets has several values. Add `separator: "|"`.')
        if self.training_only and self.hash_buckets and self.reference is None:
            raise ValueError("hashed tokens are not counted, so state the `reference`.")
        return self


class Numeric(_VocabularyOptions, _ColumnField):
    """A column of numbers: binned, used as a value, or treated as tokens."""

    type: Literal["numeric"]
    encoding: Literal["bins", "value", "token"] = "bins"
    binning: Literal["label", "quantile"] = "label"
    num_bins: int = pydantic.Field(40, ge=2, le=4096)
    edges: tuple[float, ...] | None = pydantic.Field(None, min_length=1, max_length=4096)
    reference: float | None = None

    def get_ignored_settings(self) -> dict[str, str]:
        reasons = super().get_ignored_settings()
        encoding_reason = f"the encoding is {self.encoding}"
        if self.encoding != "token":
            reasons |= dict.fromkeys(("min_count", "max_size"), encoding_reason)
        if self.encoding != "bins":
            reasons |= dict.fromkeys(("binning", "num_bins"), encoding_reason)
        if self.edges:
            reasons |= dict.fromkeys(("binning", "num_bins"), "the edges are given")
        return reasons

    @pydantic.model_validator(mode="after")
    def _check_edges(self) -> Self:
        if self.edges and self.encoding != "bins":
            raise ValueError(f"edges need `encoding: bins`, not {self.encoding!r}. Remove one.")
        if self.edges and any(low >= high for low, high in itertools.pairwise(self.edges)):
            raise ValueError(f"edges {list(self.edges)} must increase. Sort them and drop repeats.")
        return self


class Calendar(_BaseField):
    """The hour of the day or the day of the week, taken from the schema's time column."""

    type: Literal["hour", "weekday"]

    def get_ignored_settings(self) -> dict[str, str]:
        return {"input_name": "the input is the time column"}


class Cross(_HashingOptions):
    """Each combination of the features of some other fields."""

    type: Literal["cross"] = "cross"
    cross: tuple[str, ...] = pydantic.Field(min_length=2, max_length=8)


class MultiValuedCross(Cross):
    """A cross with a multi-valued part. `resolve_fields` converts a `Cross` to it."""


class Aggregation(NamedTuple):
    """What an aggregate field computes. A mean with no `of` is that of the label."""

    function: str
    of: str | None
    by: tuple[str, ...]
    window_days: int | None
    max_values: int | None = None

    @property
    def column(self) -> str:
        """The name of the column that holds the result. Equal aggregations share it."""
        words = [self.function]
        if self.max_values:
            words.append(str(self.max_values))
        if self.of:
            words.append(f"of {self.of}")
        words.append(f"by {', '.join(self.by)}")
        if self.window_days:
            words.append(f"over {self.window_days}d")
        return " ".join(words)


class Aggregate(_ColumnField):
    """The base of the fields that summarize the rows of earlier days with the same key."""

    aggregate: str
    by: KeyColumns
    of: str | None = pydantic.Field(None, min_length=1)
    window_days: int | None = pydantic.Field(None, ge=1, le=3660)

    def get_aggregation(self) -> Aggregation:
        """Returns the settings that determine its values."""
        return Aggregation(self.aggregate, self.of, self.by, self.window_days)

    @pydantic.model_validator(mode="after")
    def _check_column_settings(self) -> Self:
        for name in ("column", "input_name", "training_only", "weighted", "brackets"):
            if getattr(self, name, None):
                raise ValueError(f"an aggregate is computed, not read. Remove {name}.")
        return self


class NumericAggregate(Aggregate, Numeric):
    """The number of earlier rows, or the mean of their label or of the column `of`."""

    type: Literal["numeric"] = "numeric"
    aggregate: Literal["count", "mean"]

    @pydantic.model_validator(mode="after")
    def _check_count(self) -> Self:
        if self.aggregate == "count" and self.of:
            raise ValueError(f"count counts rows, not {self.of!r}. Remove `of`, or add it to `by`.")
        return self


class LastValues(Aggregate, Categorical):
    """The most recent tokens of the column `of`, as a multi-valued field."""

    type: Literal["categorical"] = "categorical"
    aggregate: Literal["last"]
    of: str = pydantic.Field(min_length=1)
    max_values: int = pydantic.Field(10, ge=1, le=MAX_LAST_VALUES)
    separator: Literal["\x1f"] = "\x1f"

    internal = ("separator",)

    def get_aggregation(self) -> Aggregation:
        return super().get_aggregation()._replace(max_values=self.max_values)


_AnyField = Categorical | Numeric | Calendar | Cross | NumericAggregate | LastValues
_AGGREGATE_TYPES: dict[str, type[_AnyField]] = {
    "count": NumericAggregate,
    "mean": NumericAggregate,
    "last": LastValues,
}
_FIELD_TYPES: dict[str, type[_AnyField]] = {
    "categorical": Categorical,
    "numeric": Numeric,
    "hour": Calendar,
    "weekday": Calendar,
    "cross": Cross,
}


def _parse_field(raw_value: Any) -> _AnyField:
    """Validates a field's mapping, or the name of its type, as that type."""
    if isinstance(raw_value, _AnyField):
        return raw_value
    settings = raw_value if isinstance(raw_value, Mapping) else {"type": raw_value}
    if "aggregate" in settings:
        function = str(settings["aggregate"])
        if function not in _AGGREGATE_TYPES:
            raise ValueError(
                f"the aggregate is {function!r}. Make it one of {', '.join(_AGGREGATE_TYPES)}."
            )
        return _AGGREGATE_TYPES[function].model_validate(settings)
    type_name = str(settings.get("type", "cross" if "cross" in settings else None))
    if type_name not in _FIELD_TYPES:
        raise ValueError(f"the type is {type_name!r}. Make it one of {', '.join(_FIELD_TYPES)}.")
    return _FIELD_TYPES[type_name].model_validate(settings)


_FieldInput = _AnyField | Literal["categorical", "numeric", "hour", "weekday"]
Field = Annotated[
    _AnyField, pydantic.BeforeValidator(_parse_field, json_schema_input_type=_FieldInput)
]


def has_vocabulary(field: Field) -> bool:
    """Whether the field's features are the values seen in training."""
    if isinstance(field, Categorical | Cross):
        return field.hash_buckets is None
    return isinstance(field, Numeric) and field.encoding == "token"


def is_multi_valued(field: Field) -> bool:
    """Whether a row can hold several of the field's features."""
    return isinstance(field, MultiValuedCross) or bool(getattr(field, "separator", None))


def has_values(field: Field) -> bool:
    """Whether the field's features can have a value other than 1."""
    return is_multi_valued(field) or (isinstance(field, Numeric) and field.encoding == "value")


def is_binned(field: Field) -> bool:
    """Whether the field is numeric and binned."""
    return isinstance(field, Numeric) and field.encoding == "bins"


def is_training_only(field: Field) -> bool:
    """Whether scoring replaces the field's column with a reference value."""
    return isinstance(field, _ColumnField) and field.training_only


def find_calendar_field(fields: Mapping[str, Field]) -> int | None:
    """Returns the index of the first `hour` or `weekday` field, if there is one."""
    indices = (index for index, field in enumerate(fields.values()) if isinstance(field, Calendar))
    return next(indices, None)


def resolve_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Validates the constraints between fields, and converts those whose type depends on others."""
    numeric_columns = {
        field.column or name
        for name, field in fields.items()
        if isinstance(field, Numeric) and not isinstance(field, Aggregate)
    }
    resolved_fields = dict(fields)
    for name, field in fields.items():
        if isinstance(field, Cross):
            resolved_fields[name] = _resolve_cross(name, field, fields)
        elif isinstance(field, Aggregate):
            continue
        elif isinstance(field, Categorical) and (field.column or name) in numeric_columns:
            # A column has one type in the signature, and numbers can be tokens too.
            if field.separator or field.hash_buckets:
                raise ValueError(
                    f"{name!r} reads a numeric column, which cannot be split or hashed."
                )
            settings = field.model_dump(exclude_defaults=True)
            resolved_fields[name] = Numeric(**settings | {"type": "numeric", "encoding": "token"})
    return resolved_fields


def _resolve_cross(name: str, field: Cross, fields: Mapping[str, Field]) -> Cross:
    for part_name in field.cross:
        if part_name not in fields:
            hint = format_suggestion(part_name, list(fields))
            raise ValueError(f"{name!r} crosses {part_name!r}, which is not a field.{hint} Add it.")
        part = fields[part_name]
        is_real_valued = getattr(part, "encoding", "") == "value" or getattr(
            part, "weighted", False
        )
        if isinstance(part, Cross) or is_real_valued or field.cross.count(part_name) > 1:
            raise ValueError(
                f"{name!r} cannot cross {part_name!r}. Name distinct fields that have tokens or "
                "bins, and that are neither weighted nor crosses."
            )
    multi_valued = [part_name for part_name in field.cross if is_multi_valued(fields[part_name])]
    if len(multi_valued) > 1:
        raise ValueError(
            f"{name!r} crosses the multi-valued fields {multi_valued}. Keep one of them."
        )
    cross_type = MultiValuedCross if multi_valued else Cross
    return cross_type(**field.model_dump(exclude_unset=True))
