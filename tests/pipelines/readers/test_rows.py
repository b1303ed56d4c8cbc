import pandas as pd
import pyarrow as pa

from ffm_model.config.schema import Schema
from ffm_model.decoding.decode import DecodeOptions, decode_block
from ffm_model.decoding.frames import read_frame
from ffm_model.decoding.frames import read_rows as read_dicts
from tests.pipelines.readers.event_log import EVENT_SCHEMA, make_events


def test_frames_and_dicts_accept_nested_paths():
    request, rows = DecodeOptions(Schema.load(EVENT_SCHEMA)), make_events(4)
    blocks = [read_dicts(rows, request.selection, None)]
    for frame in (pd.DataFrame(rows), pa.Table.from_pylist(rows)):
        blocks += read_frame(frame, request.selection, None)
    for raw in blocks:
        users, skus = (
            value.to_pylist() for value in decode_block(raw, request).block.get_text_columns()
        )
        assert users == ["", *(str(2**60 + n) for n in (1, 2, 3))]
        assert skus == ["", "é1", "é2|é3", ""]
