"""Drafts the fields of a frame whose columns have all been chosen as inputs."""

import logging
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from ffm_model.decoding.row_errors import RowErrors
from pipelines.schema_inference import names
from pipelines.schema_inference.column_sample import SAMPLE_ROWS, ColumnSample
from pipelines.schema_inference.columns import Usage, infer_fields

_log = logging.getLogger(__name__)


def draft_fields(
    table: pa.Table, labels: np.ndarray, categorical_columns: Collection[str] = ()
) -> dict[str, Any]:
    """Returns a schema's `fields`, and its `time` if there is one, given 0/1 labels.

    Unlike `init`, this omits only the columns that no field can represent, and warns of each.
    """
    indices = np.unique(np.linspace(0, len(table) - 1, SAMPLE_ROWS).astype(int))
    columns = {
        name: ColumnSample.from_array(column.combine_chunks(), name, RowErrors(len(indices)))
        for name, column in zip(table.column_names, table.take(indices).columns, strict=True)
        if not pa.types.is_dictionary(column.type) and name not in categorical_columns
    }
    inferred = infer_fields(columns, labels[indices].astype(float))
    fields = {}
    for name in dict.fromkeys([*table.column_names, *inferred.drafts]):
        draft = inferred.drafts.get(name)
        if draft is None:
            fields[name] = "categorical"
        elif draft.usage is Usage.UNSUPPORTED:
            _log.warning("Column %r is not used: it is %s.", name, draft.comment)
        elif draft.usage is Usage.UNINFORMATIVE and _stores_quantity(table.field(name)):
            fields[name] = "numeric"
        elif draft.usage is not Usage.EVENT_TIME:
            fields[name] = draft.field
    return {"fields": fields, "time": inferred.time}


def _stores_quantity(column: pa.Field) -> bool:
    type_checks = (
        pa.types.is_integer,
        pa.types.is_floating,
        pa.types.is_decimal,
        pa.types.is_duration,
        pa.types.is_timestamp,
    )
    return any(check(column.type) for check in type_checks) and not names.suggests_id(column.name)
