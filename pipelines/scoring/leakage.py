"""Warns when the rows to evaluate are among those that a model's aggregates were computed from."""

import contextlib
import datetime
import logging

import numpy as np

from ffm_model.config.errors import MissingColumnError
from ffm_model.decoding.block import TIMES
from ffm_model.decoding.decode import DecodeOptions
from pipelines.readers.sources.catalog import open_sources
from pipelines.scoring.files import FilesToScore
from pipelines.scoring.sampling import read_blocks

_log = logging.getLogger(__name__)


def warn_about_aggregated_rows(inputs: FilesToScore) -> None:
    """Checks the first block of `inputs`, if it has the time column."""
    info = inputs.info
    dates = [table.last_date for table in (info.tables or {}).values() if table.last_date]
    if not dates:
        return
    end = datetime.datetime.combine(max(dates), datetime.time.max, datetime.UTC)
    schema = info.data_schema
    assert schema.time
    excluded_columns = frozenset(schema.column_names) - {schema.time.column}
    options = DecodeOptions(schema, reads_time=True, excluded_columns=excluded_columns)
    with contextlib.suppress(MissingColumnError):
        sources = open_sources(inputs.files[:1], schema.input, options.selection, info.decimal)
        read = next(read_blocks(sources, options), None)
        if read and np.any(read.decoded.block.extras[TIMES] <= end.timestamp()):
            _log.warning(
                "The model's aggregates include the days up to %s, and some of these rows are not "
                "later. They are scored with later values, and with their own labels if they were "
                "in the training input, so the metrics may be too good. Evaluate on later days.",
                max(dates),
            )
