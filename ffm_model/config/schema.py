"""The schema: the single description of a data set, which configures every stage."""

import collections
import functools
import hashlib
import itertools
import keyword
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from ffm_model.config.base import Config, OneOf
from ffm_model.config.errors import FfmError
from ffm_model.config.fields import (
    INPUT_NAME_PATTERN,
    Aggregate,
    Aggregation,
    Calendar,
    Categorical,
    Cross,
    Field,
    Numeric,
    is_training_only,
    resolve_fields,
)
from ffm_model.config.limits import MAX_FIELDS, MAX_JOINS
from ffm_model.config.registry import TASKS
from ffm_model.config.sections import (
    Derive,
    Input,
    Join,
    Label,
    NegativeSampling,
    Time,
    normalize_name,
)
from ffm_model.config.tables import Table
from ffm_model.config.time_format import EPOCH_UNITS

DEFAULT_POWER = 1.5


class Schema(Config):
    """The label, the fields, and how to read and split the rows."""

    label: Label = pydantic.Field(default_factory=Label)
    fields: dict[str, Field] = pydantic.Field(min_length=1)
    task: Annotated[str, OneOf(TASKS)] = "binary"
    power: float = pydantic.Field(DEFAULT_POWER, ge=1, le=2)
    joins: dict[Annotated[str, pydantic.Field(pattern=r"^[^.]+$")], Join] = pydantic.Field(
        default_factory=dict, max_length=MAX_JOINS
    )
    derive: Derive | None = None
    weight: str | None = None
    time: Time | None = None
    input: Input = pydantic.Field(default_factory=Input)
    holdout: float = pydantic.Field(0.1, gt=0, lt=1)
    negative_sampling: NegativeSampling | None = None
    max_rejected_share: float = pydantic.Field(0.01, ge=0, le=1)

    @pydantic.field_validator("fields", mode="before")
    @classmethod
    def _check_field_count(cls, fields: Any) -> Any:
        if isinstance(fields, Mapping) and len(fields) > MAX_FIELDS:
            raise ValueError(f"{len(fields):,} fields are over the limit of {MAX_FIELDS:,}.")
        return fields

    @pydantic.field_validator("fields")
    @classmethod
    def _resolve_fields(cls, fields: dict[str, Field]) -> dict[str, Field]:
        return resolve_fields(fields)

    @classmethod
    def from_yaml(cls, text: bytes, origin: str) -> Self:
        """Also resolves the paths of `joins` and `derive` against the directory of `origin`."""
        schema = super().from_yaml(text, origin)
        join_paths = {
            name: posixpath.join(posixpath.dirname(origin), os.path.expanduser(str(join.path)))
            for name, join in schema.joins.items()
            if "://" not in str(join.path)
        }
        schema = schema.replace_join_paths(join_paths)
        if not schema.derive:
            return schema
        path = posixpath.join(posixpath.dirname(origin), schema.derive.function)
        return schema.replace(derive=schema.derive.model_copy(update={"function": path}))

    @pydantic.model_validator(mode="after")
    def _check_task(self) -> Self:
        for task, entry in TASKS.items():
            for path in entry.settings:
                if path not in TASKS[self.task].settings and self._is_changed(path):
                    raise ValueError(
                        f"{path} needs `task: {task}`, but the task is {self.task}. Remove it."
                    )
        if self.negative_sampling and self.label.soft:
            raise ValueError("only labels of two classes have negatives. Remove negative_sampling.")
        return self

    @pydantic.model_validator(mode="after")
    def _check_label(self) -> Self:
        if not self.ranks_catalog:
            if not self.label.column:
                raise ValueError(
                    "label: this setting is required. Name its column or, if every row is a "
                    "positive, set `task: retrieval`."
                )
            return self
        if self.label.column:
            raise ValueError(
                f"`task: {self.task}` has no label, since every row is a positive. Remove the "
                "label, and any negative rows."
            )
        for name, field in self.fields.items():
            if isinstance(field, Aggregate) and field.aggregate == "mean" and not field.of:
                raise ValueError(f"`task: {self.task}` has no label for {name!r}. Add `of`.")
        return self

    @classmethod
    def from_user_input(cls, raw_value: Any, origin: str) -> Self:
        schema = super().from_user_input(raw_value, origin)
        if not schema.derive:  # Its columns are not known until it is traced.
            schema.check_catalog_fields()
        return schema

    def check_catalog_fields(self) -> None:
        """Raises if the task ranks a catalog, and the fields do not split into context and item.

        This is not a validator, since preprocessing makes schemas of some of the fields.
        """
        if not self.ranks_catalog or self.is_separable:
            return
        task = f"`task: {self.task}`"
        if not self.candidate_columns:
            raise FfmError(f"{task} needs the item's fields. Mark them `candidate: true`.")
        for name in itertools.compress(self.fields, self.candidate_fields):
            if not self.candidate_columns.issuperset(self.get_raw_columns(name)):
                raise FfmError(
                    f"{name!r} depends on both the context and the item, so {task} cannot compute "
                    "it for a sampled item. Remove it."
                )
        raise FfmError(f"{task} needs a field that describes the context, such as the user.")

    def _is_changed(self, path: str) -> bool:
        """Returns whether the setting at a dotted `path` differs from its default."""
        *parent_names, name = path.split(".")
        parent = functools.reduce(getattr, parent_names, self)
        return bool(getattr(parent, name) != type(parent).model_fields[name].default)

    @pydantic.model_validator(mode="after")
    def _check_delayed_label(self) -> Self:
        event_time = self.label.event_time
        if not event_time:
            return self
        if not self.time:
            raise ValueError("label.event_time needs the time of each row. Add `time: COLUMN`.")
        if normalize_name(event_time) in (
            normalize_name(self.label.column),
            normalize_name(self.time.column),
        ):
            raise ValueError(
                f"label.event_time is {event_time!r}, which is also the label or the time. Name "
                "the column that has the time of each conversion."
            )
        for name in self.fields:
            if normalize_name(event_time) in map(normalize_name, self.get_raw_columns(name)):
                raise ValueError(
                    f"field {name!r} reads label.event_time, which leaks the label. Remove it."
                )
        return self

    @pydantic.model_validator(mode="after")
    def _check_tables(self) -> Self:
        for name, join in self.joins.items():
            self._check_table_key(f"join {name!r}", join.key)
            later_joins = list(self.joins)[list(self.joins).index(name) :]
            if any(self._find_join(column) in later_joins for column in join.key):
                raise ValueError(f"the key of join {name!r} can come only from an earlier join.")
        for name, field in self.fields.items():
            if isinstance(field, Aggregate):
                self._check_aggregate(f"aggregate {name!r}", self._get_aggregation(field))
            if is_training_only(field) and self.get_column(name) in self.joined_columns:
                raise ValueError(f"{name!r} is a joined column, so it cannot be training_only.")
        for name, is_candidate in zip(self.fields, self.candidate_fields, strict=True):
            is_marked = getattr(self.fields[name], "candidate", False)
            if is_marked and not is_candidate and self.get_column(name) in self.table_columns:
                raise ValueError(
                    f"{name!r} is a candidate, but the field of its key is not. Mark that too."
                )
        return self

    def _check_aggregate(self, description: str, aggregation: Aggregation) -> None:
        if not self.time:
            raise ValueError(f"{description} needs the time of each row. Add `time: COLUMN`.")
        self._check_table_key(description, aggregation.by)
        if not aggregation.of:
            return
        reserved_columns = [*self.label_columns, self.time.column, *self.derived_columns]
        if normalize_name(aggregation.of) in map(normalize_name, reserved_columns):
            raise ValueError(
                f"{description} cannot be of {aggregation.of!r}, which is the time, a derived "
                "column or part of the label or weight. For the label, use `aggregate: mean`."
            )
        if aggregation.of in self.multi_valued_columns:
            raise ValueError(f"{description} cannot be of the multi-valued {aggregation.of!r}.")

    def _check_table_key(self, description: str, key: tuple[str, ...]) -> None:
        for column in key:
            if normalize_name(column) in map(normalize_name, self.label_columns):
                problem = "is part of the label or weight"
            elif column in self.derived_columns:
                problem = "is derived, and derive runs after tables are looked up"
            elif column in self.multi_valued_columns:
                problem = "is multi-valued"
            elif column in self.numeric_columns:
                problem = "is read as a number. Make its field categorical"
            else:
                continue
            raise ValueError(f"{description} cannot have the key {column!r}, which {problem}.")

    def get_ignored_settings(self) -> dict[str, str]:
        unused = [
            name for name in self.joins if name not in map(self._find_join, self.column_names)
        ]
        if not unused or self.derive:  # The inputs of `derive` are not known until it is traced.
            return {}
        return {"joins": f"no field reads a column of {unused[0]!r}, as in {unused[0]}.COLUMN"}

    @pydantic.model_validator(mode="after")
    def _check_field_columns(self) -> Self:
        target_columns = {normalize_name(name) for name in (self.label.column, self.weight) if name}
        for name, field in self.fields.items():
            if isinstance(field, Calendar) and not self.time:
                raise ValueError(f"field {name!r} needs a time column. Add `time: COLUMN`.")
            for column in (name, *self.get_raw_columns(name)):
                if normalize_name(column) in target_columns:
                    raise ValueError(
                        f"{column!r} is the label or weight. Remove it from the fields."
                    )
            if not is_training_only(field):
                continue
            column = self.get_column(name)
            if column in self.derived_columns or len(self._fields_by_column[column]) > 1:
                raise ValueError(
                    f"{name!r} is training_only, so it needs a raw column that nothing else reads."
                )
        has_formatted_time = self.time and "%" in (self.time.format or "")
        if has_formatted_time and self.calendar_column in self.numeric_columns:
            raise ValueError(
                f"{self.calendar_column!r} cannot be both a number and a formatted time. "
                "Make that field categorical, or remove it."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _check_input_names(self) -> Self:
        if not self.input_names:
            raise ValueError("no field is left for scoring. Add one that is not training_only.")
        name_counts = collections.Counter(map(_to_argument_name, self.column_names.values()))
        for name in self.column_names.values():
            if name_counts[_to_argument_name(name)] > 1 or not _is_valid_input_name(name):
                raise ValueError(f"the input name {name!r} is taken. Choose another.")
        return self

    def replace(self, **changes: Any) -> Self:
        """Returns a validated copy with some settings changed."""
        return self.model_validate(self.get_explicit_values() | changes)

    def replace_join_paths(self, paths: Mapping[str, Any]) -> Self:
        """Returns a copy in which each join that `paths` names has that path."""
        if not self.joins:
            return self
        joins = {
            name: join.model_copy(update={"path": paths.get(name, join.path)})
            for name, join in self.joins.items()
        }
        return self.replace(joins=joins)

    @property
    def ranks_catalog(self) -> bool:
        """Whether every row is a positive, and the model is measured by ranking their items."""
        return TASKS[self.task].ranks_catalog

    @property
    def objective(self) -> str:
        """The task and its loss's parameters. Losses are comparable only under one objective."""
        if "power" in TASKS[self.task].settings:
            return f"{self.task} with power {self.power:g}"
        return self.task

    @property
    def derived_columns(self) -> Mapping[str, tuple[str, ...]]:
        """Maps each column that `derive` computes to the raw columns that it depends on."""
        return self.derive.outputs if self.derive else {}

    @functools.cached_property
    def after_derive(self) -> "Schema":
        """The schema of the same fields, for rows that already have the derived columns."""
        return self.replace(derive=None) if self.derive else self

    @functools.cached_property
    def numeric_columns(self) -> list[str]:
        """The raw columns that the model takes as float64, in order."""
        columns = self._list_raw_columns(Numeric, "number")
        typed_columns = columns + self._list_raw_columns(Categorical, "text")
        columns += [name for name in self._list_aggregated("mean") if name not in typed_columns]
        time_column = self.calendar_column
        if time_column and self.time and self.time.format in EPOCH_UNITS:
            field_columns = columns + self._list_raw_columns(Categorical, "text")
            if time_column not in field_columns:
                columns.append(time_column)
        return columns

    @functools.cached_property
    def text_columns(self) -> list[str]:
        """The raw columns that the model takes as strings, in order."""
        columns = self._list_raw_columns(Categorical, "text")
        time_column = self.calendar_column
        if time_column and time_column not in columns + self.numeric_columns:
            columns.append(time_column)
        columns += [
            name for name in self._list_aggregated("last") if name not in self.numeric_columns
        ]
        columns += [column for aggregation in self._aggregations for column in aggregation.by]
        for name, join in reversed(self.joins.items()):  # A key can come from an earlier join.
            if name in map(self._find_join, columns + self.numeric_columns):
                columns += join.key
        return list(dict.fromkeys(columns))

    @functools.cached_property
    def tables(self) -> list[Table]:
        """The tables of the joins and then of the aggregates, in the order of their lookup."""
        tables = []
        for name, join in self.joins.items():
            texts = tuple(column for column in self.text_columns if self._find_join(column) == name)
            numbers = tuple(
                column for column in self.numeric_columns if self._find_join(column) == name
            )
            if texts or numbers:
                tables.append(Table(name, join.key, texts, numbers))
        for aggregation, name in self._aggregations.items():
            columns = (aggregation.column,)
            texts, numbers = (columns, ()) if aggregation.function == "last" else ((), columns)
            tables.append(Table(name, aggregation.by, texts, numbers, aggregation))
        return tables

    @functools.cached_property
    def table_columns(self) -> dict[str, Table]:
        """Maps each column that a join or an aggregate fills to its table."""
        return {column: table for table in self.tables for column in table.columns}

    @functools.cached_property
    def joined_columns(self) -> list[str]:
        """The columns that joins fill, unless a row supplies them."""
        return [column for column, table in self.table_columns.items() if not table.aggregation]

    @functools.cached_property
    def internal_columns(self) -> list[str]:
        """The columns that scoring never reads: aggregates, and those that only they summarize."""
        aggregated = self._list_aggregated("mean") + self._list_aggregated("last")
        scored = {column for table in self.tables for column in table.key}
        scored.update(self.joined_columns, self._fields_by_column)
        results = [aggregation.column for aggregation in self._aggregations]
        return results + [column for column in dict.fromkeys(aggregated) if column not in scored]

    @functools.cached_property
    def _aggregations(self) -> dict[Aggregation, str]:
        """Maps each distinct aggregation to the name of a field that has it."""
        return {
            self._get_aggregation(field): name
            for name, field in self.fields.items()
            if isinstance(field, Aggregate)
        }

    def _get_aggregation(self, field: Aggregate) -> Aggregation:
        aggregation = field.get_aggregation()
        names_label = normalize_name(field.of or "") == normalize_name(self.label.column)
        return (
            aggregation._replace(of=None)
            if names_label and field.aggregate == "mean"
            else aggregation
        )

    def _list_aggregated(self, function: str) -> list[str]:
        """Returns the distinct `of` columns of the aggregates with a `function`."""
        columns = [item.of for item in self._aggregations if item.function == function and item.of]
        return list(dict.fromkeys(columns))

    def _find_join(self, column: str) -> str | None:
        """Returns the name of the join that a column is from, if any."""
        name, separator, _ = column.partition(".")
        return name if separator and name in self.joins else None

    def _list_raw_columns(self, field_type: type, input_type: str) -> list[str]:
        """Returns the raw columns of `field_type` fields, then `derive`'s of `input_type`."""
        columns = [
            self.get_column(name)
            for name, field in self.fields.items()
            if isinstance(field, field_type) and self.get_column(name) not in self.derived_columns
        ]
        derive_inputs = self.derive.inputs if self.derive else {}
        columns += [name for name in derive_inputs if derive_inputs[name] == input_type]
        return list(dict.fromkeys(columns))

    @functools.cached_property
    def column_names(self) -> dict[str, str]:
        """Maps each raw column of the model to a name that is valid in a TensorFlow graph."""
        columns = self.text_columns + self.numeric_columns
        explicit_names = {
            self.get_column(name): field.input_name
            for name, field in self.fields.items()
            if not isinstance(field, Cross) and field.input_name
        }
        name_counts = collections.Counter(
            _to_argument_name(explicit_names.get(column, column)) for column in columns
        )

        def choose_name(column: str) -> str:
            if column in explicit_names:
                return explicit_names[column]
            if _is_valid_input_name(column) and name_counts[_to_argument_name(column)] == 1:
                return column
            return _make_ascii_name(column)

        return {column: choose_name(column) for column in columns}

    @functools.cached_property
    def input_names(self) -> dict[str, str]:
        """Maps each raw column that scoring takes to its name in the serving signature."""
        excluded = {*self.training_only_columns, *self.joined_columns, *self.internal_columns}
        return {
            column: name for column, name in self.column_names.items() if column not in excluded
        }

    @functools.cached_property
    def request_names(self) -> dict[str, str]:
        """`input_names`, and the names of the joined columns, which a request may supply."""
        columns = {*self.input_names, *self.joined_columns}
        return {column: name for column, name in self.column_names.items() if column in columns}

    @functools.cached_property
    def training_only_columns(self) -> dict[str, str]:
        """Maps each raw column that scoring replaces with a reference value to its field."""
        return {
            self.get_column(name): name
            for name, field in self.fields.items()
            if is_training_only(field)
        }

    @functools.cached_property
    def candidate_columns(self) -> set[str]:
        """The raw columns that differ between the candidates of one ranking request.

        The fields that read a column directly decide. If it has none, those that depend on it do.
        """
        columns = set()
        indirect_columns = {*self.derived_columns, *self.table_columns}
        for column, names in self._fields_by_column.items():
            direct_names = [name for name in names if self.get_column(name) not in indirect_columns]
            deciding_fields = [self.fields[name] for name in direct_names or names]
            if any(getattr(field, "candidate", False) for field in deciding_fields):
                columns.add(column)
        return columns

    @functools.cached_property
    def item_columns(self) -> set[str]:
        """`candidate_columns`, and the joined columns whose key depends on them."""
        return self.candidate_columns | {
            column
            for column in self.joined_columns
            if not self.candidate_columns.isdisjoint(self._expand_to_keys(column))
        }

    @property
    def candidate_fields(self) -> list[bool]:
        """Whether each field differs between the candidates of one ranking request."""
        return [
            not self.candidate_columns.isdisjoint(self.get_raw_columns(name))
            for name in self.fields
        ]

    @property
    def is_separable(self) -> bool:
        """Whether there are context and candidate inputs, and no field depends on both."""
        has_context = bool(self.input_names.keys() - self.candidate_columns)
        candidate_field_names = list(itertools.compress(self.fields, self.candidate_fields))
        has_mixed_field = any(
            not self.candidate_columns.issuperset(self.get_raw_columns(name))
            for name in candidate_field_names
        )
        return has_context and bool(candidate_field_names) and not has_mixed_field

    @functools.cached_property
    def optional_columns(self) -> frozenset[str]:
        """The raw columns that a file may lack, since every field that reads them is optional."""
        return frozenset(
            column
            for column, names in self._fields_by_column.items()
            if all(getattr(self.fields[name], "optional", False) for name in names)
        ).difference(self.label_columns)

    @functools.cached_property
    def _fields_by_column(self) -> dict[str, list[str]]:
        """Maps each raw column to the names of the fields that read it, except crosses."""
        names_by_column = collections.defaultdict(list)
        for name, field in self.fields.items():
            if not isinstance(field, Cross):
                for column in self.get_raw_columns(name):
                    names_by_column[column].append(name)
        return dict(names_by_column)

    def get_column(self, name: str) -> str:
        """Returns the raw or derived column that a field reads. A cross has none."""
        field = self.fields[name]
        if self.time and isinstance(field, Calendar):
            return self.time.column
        if isinstance(field, Aggregate):
            return self._get_aggregation(field).column
        return getattr(field, "column", None) or name

    def get_graph_inputs(self, name: str) -> tuple[str, ...]:
        """Returns the transform graph's columns that a field depends on. Tables fill some."""
        field = self.fields[name]
        if isinstance(field, Cross):
            return tuple(column for part in field.cross for column in self.get_graph_inputs(part))
        column = self.get_column(name)
        return self.derived_columns.get(column, (column,))

    def get_raw_columns(self, name: str) -> tuple[str, ...]:
        """Returns the raw columns that a field depends on. For a table's column, its keys."""
        inputs = self.get_graph_inputs(name)
        return tuple(key for column in inputs for key in self._expand_to_keys(column))

    def _expand_to_keys(self, column: str) -> tuple[str, ...]:
        if column not in self.table_columns:
            return (column,)
        keys = self.table_columns[column].key
        return tuple(dict.fromkeys(raw for key in keys for raw in self._expand_to_keys(key)))

    @functools.cached_property
    def multi_valued_columns(self) -> dict[str, Categorical]:
        """Maps each multi-valued raw column to a field that splits it: a weighted one, if any."""
        weighted_last = sorted(
            self.fields.items(), key=lambda item: getattr(item[1], "weighted", False)
        )
        return {
            self.get_column(name): field
            for name, field in weighted_last
            if isinstance(field, Categorical)
            and field.separator
            and self.get_column(name) not in self.derived_columns
        }

    @property
    def label_columns(self) -> list[str]:
        """The raw columns that make up a row's label and weight."""
        label = self.label
        names = (label.column, label.impressions, label.event_time, self.weight)
        return [name for name in names if name]

    @property
    def negative_rate(self) -> float:
        """The fraction of negative rows that reach the records."""
        return self.negative_sampling.rate if self.negative_sampling else 1.0

    @property
    def rate_to_sample(self) -> float:
        """The fraction of negative rows that the pipeline itself keeps."""
        sampling = self.negative_sampling
        return sampling.rate if sampling and not sampling.already else 1.0

    @property
    def calendar_column(self) -> str | None:
        """The time column, if an `hour` or `weekday` field reads it."""
        has_calendar_field = any(isinstance(field, Calendar) for field in self.fields.values())
        return self.time.column if self.time and has_calendar_field else None


def _is_valid_input_name(name: str) -> bool:
    return bool(re.fullmatch(INPUT_NAME_PATTERN, name)) and name not in ("self", *keyword.kwlist)


def _to_argument_name(name: str) -> str:
    """Returns the identifier that TensorFlow derives from an input's name. It must be unique."""
    return re.sub(r"^(?=\d)", "arg_", re.sub(r"[.-]", "_", name.lower()))


def _make_ascii_name(column: str) -> str:
    prefix = "_".join(re.findall(r"[A-Za-z0-9]+", column)) or "column"
    return f"{prefix}_{hashlib.sha256(column.encode()).hexdigest()[:6]}"
