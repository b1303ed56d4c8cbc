"""TensorFlow Serving's JSON for prediction requests and replies."""

import base64
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import pydantic_core

from ffm_model.config.base import format_suggestion
from ffm_model.config.limits import MAX_REQUEST_ROWS, MAX_REQUEST_TERMS
from ffm_model.config.tables import WITH_JOINED_SUFFIX
from ffm_model.decoding.nested import follow_json_path
from ffm_model.export.model import Model

DEFAULT_SIGNATURE = "serving_default"
# Stands for the value of an optional key that an object leaves out.
_ABSENT = object()


class RequestError(Exception):
    """A request that cannot be answered, and its HTTP `status`."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


@dataclasses.dataclass(slots=True)
class Call:
    """A request, with its values as they were sent.

    Attributes:
        cells: A value for each of the signature's columns: row after row if `by_row`, and
            otherwise a list for each column. In `rank`, a context column's list has one value.
        ignored_key_count: The number of keys that the model has no use for.
    """

    signature: str
    by_row: bool
    row_count: int
    cells: list[Any]
    ignored_key_count: int


class RequestParser:
    """Reads requests for one model. A signature's `columns` have the text ones first."""

    def __init__(self, model: Model) -> None:
        self._info = model.info
        self._schema = model.info.data_schema
        self.columns = model.signatures
        self._input_names = {
            signature: [model.info.request_names[column] for column in columns]
            for signature, columns in self.columns.items()
        }
        self._getters = {
            signature: operator.itemgetter(*names) for signature, names in self._input_names.items()
        }
        joined_columns = self._schema.joined_columns
        self._optional_columns = self._schema.optional_columns.union(joined_columns)
        # An object with none of these keys supplies no joined column, which spares it a search.
        self._joined_keys = {*joined_columns, *self._schema.joins}
        self._joined_keys.update(model.info.request_names[column] for column in joined_columns)
        self._joined_names = {
            signature: [
                model.info.request_names[column] for column in columns if column in joined_columns
            ]
            for signature, columns in self.columns.items()
        }

    def parse(self, body: bytes) -> Call:
        """Reads the body of a `:predict` request."""
        try:
            request = orjson.loads(body)
        except orjson.JSONDecodeError:
            try:  # Slower, but it takes NaN as TensorFlow Serving does.
                request = pydantic_core.from_json(body, allow_inf_nan=True)
            except ValueError as error:
                raise RequestError(f"The body is not JSON: {error}.") from None
        if type(request) is not dict or ("instances" in request) == ("inputs" in request):
            raise RequestError('The body must be an object with either "instances" or "inputs".')
        signature = self.find_signature(request.get("signature_name"))
        if "instances" in request:
            call = self._from_rows(signature, request["instances"])
        else:
            call = self.from_columns(signature, request["inputs"])
        if b'"b64"' in body:
            try:
                call.cells = _decode_base64(call.cells)
            except (TypeError, ValueError, RecursionError) as error:
                raise RequestError(f'A "b64" value is not base64: {error}.') from None
        return call

    def find_signature(self, name: Any) -> str:
        """Checks a signature's name, which may be empty. Any signature takes joined columns."""
        if isinstance(name, str) and self._schema.joined_columns:
            name = name.removesuffix(WITH_JOINED_SUFFIX)
        if name and (not isinstance(name, str) or name not in self.columns):
            raise RequestError(
                f"There is no signature {name!r:.80}. Use one of {list(self.columns)}."
            )
        return name or DEFAULT_SIGNATURE

    def has_input(self, signature: str, key: str) -> bool:
        """Whether a key names one of a signature's inputs or columns."""
        return key in self._input_names[signature] or key in self.columns[signature]

    def from_columns(self, signature: str, inputs: Any) -> Call:
        """Reads the columnar form, which has a list for each input."""
        names = self._input_names[signature]
        columns = self.columns[signature]
        if isinstance(inputs, list) and (only_name := self._find_only_input(signature)):
            inputs = {only_name: inputs}
        value_lists, ignored_count = self._get_values(signature, inputs, row_index=None)
        varying = self._schema.item_columns if signature == "rank" else columns
        lengths = [
            len(values)
            for column, values in zip(columns, value_lists, strict=True)
            if column in varying and type(values) is list
        ]
        row_count = max(lengths, default=1)
        self.check_size(signature, row_count)
        value_lists = [
            _check_column(name, values, row_count if column in varying else None)
            for name, column, values in zip(names, columns, value_lists, strict=True)
        ]
        return Call(signature, False, row_count, value_lists, ignored_count)

    def check_size(self, signature: str, row_count: int) -> None:
        """Rejects a request with too many rows."""
        limit = MAX_REQUEST_ROWS
        if signature == "explain" or signature.endswith("_vector"):
            term_count = 1 + len(self._info.field_sizes) + len(self._info.pairs)
            limit = max(1, min(limit, MAX_REQUEST_TERMS // term_count))
        if row_count > limit:
            raise RequestError(
                f"{row_count:,} rows are over the limit of {limit:,}. Send fewer at once.", 413
            )

    def _from_rows(self, signature: str, instances: Any) -> Call:
        """Reads the row form, which has an object for each row."""
        if type(instances) is not list or not instances:
            raise RequestError('"instances" must be a list of one or more rows.')
        self.check_size(signature, len(instances))
        is_bare_value = not isinstance(instances[0], dict) or instances[0].keys() == {"b64"}
        if is_bare_value and (only_name := self._find_only_input(signature)):
            instances = [{only_name: value} for value in instances]
        cells = []
        ignored_count = 0
        for row_index, row in enumerate(instances):
            values, row_ignored_count = self._get_values(signature, row, row_index)
            cells += values
            ignored_count += row_ignored_count
        if signature == "rank" and len(instances) > 1:  # Every row has its context already.
            signature = DEFAULT_SIGNATURE
        return Call(signature, True, len(instances), cells, ignored_count)

    def _find_only_input(self, signature: str) -> str | None:
        """Returns the name of a signature's one input, if it has no other but joined columns."""
        names = set(self._input_names[signature]).difference(self._joined_names[signature])
        return names.pop() if len(names) == 1 else None

    def _get_values(
        self, signature: str, json_object: Any, row_index: int | None
    ) -> tuple[list[Any], int]:
        """Returns an object's value for each input, and the number of its other keys.

        The object is one of "instances" or, if `row_index` is None, "inputs".
        """
        names = self._input_names[signature]
        joined_names = self._joined_names[signature]
        if joined_names and type(json_object) is dict and self._joined_keys.isdisjoint(json_object):
            absent_value = _ABSENT if row_index is None else None
            json_object = dict.fromkeys(joined_names, absent_value) | json_object
        try:
            values = self._getters[signature](json_object)
        except (KeyError, TypeError):
            return self._search_values(signature, json_object, row_index)
        return list(values) if len(names) > 1 else [values], len(json_object) - len(names)

    def _search_values(
        self, signature: str, json_object: Any, row_index: int | None
    ) -> tuple[list[Any], int]:
        """As `_get_values`, for column names, nested records and optional keys too."""
        is_columnar = row_index is None
        origin = '"inputs"' if is_columnar else f"Instance {row_index}"
        if not isinstance(json_object, dict):
            raise RequestError(f"{origin} must be an object whose keys are the model's columns.")
        values = []
        used_keys = set()
        absent_names = []
        for name, column in zip(self._input_names[signature], self.columns[signature], strict=True):
            key = name if name in json_object else column
            record_key, *path = column.split(".")
            record = json_object.get(record_key, _ABSENT)
            if key in json_object:
                values.append(json_object[key])
            elif path and isinstance(record, dict | list | None):
                key = record_key
                if is_columnar and isinstance(record, list):
                    values.append([follow_json_path(row, path) for row in record])
                else:
                    values.append(follow_json_path(record, path))
            elif column in self._optional_columns:
                values.append(_ABSENT if is_columnar else None)
            else:
                absent_names.append(name)
            used_keys.add(key)
        ignored_keys = sorted(json_object.keys() - used_keys)
        if absent_names:
            hint = format_suggestion(absent_names[0], [key[:200] for key in ignored_keys[:100]])
            raise RequestError(
                f"{origin} lacks the column {', '.join(map(repr, absent_names))}."
                f"{hint.replace('Did you mean', 'Is it')} For a missing value, send null."
            )
        return values, len(ignored_keys)


def _check_column(name: str, values: Any, row_count: int | None) -> list[Any]:
    """Returns an input as a list of `row_count` values. None is for a context's one value."""
    expected_length = 1 if row_count is None else row_count
    if values is _ABSENT:
        return [None] * expected_length
    if type(values) is not list:
        if row_count is not None:
            raise RequestError(f"Column {name!r} must be a list, with a value for each row.")
        return [values]
    if len(values) != expected_length:
        reason = f"another has {row_count}"
        if row_count is None:
            reason = "it describes the context, so it takes one"
        raise RequestError(f"Column {name!r} has {len(values)} values, but {reason}.")
    return values


def write_reply(by_row: bool, outputs: Mapping[str, np.ndarray]) -> bytes:
    """Returns the reply to a `:predict` request."""
    key = "predictions" if by_row else "outputs"
    if len(outputs) == 1:  # A float32 is written with the digits that it has, as a float64.
        [array] = outputs.values()
        return orjson.dumps({key: array.astype(np.float64)}, option=orjson.OPT_SERIALIZE_NUMPY)
    lists = {name: array.tolist() for name, array in outputs.items()}
    rows = (dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True))
    return orjson.dumps({key: list(rows) if by_row else lists}, default=bytes.decode)


def _decode_base64(values: Sequence[Any]) -> list[Any]:
    """Returns the values with each `{"b64": ...}` as its bytes, in lists too."""
    decoded = []
    for value in values:
        if type(value) is list:
            value = _decode_base64(value)
        elif type(value) is dict and value.keys() == {"b64"}:
            value = base64.b64decode(value["b64"], validate=True)
        decoded.append(value)
    return decoded
