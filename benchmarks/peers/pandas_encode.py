"""Encodes CSV files as libffm text with pandas: 32 quantile bins, and tokens above a count.

    pandas_encode.py SCHEMA ENCODER_FILE [--fit] CSV TEXT [CSV TEXT ...]

With --fit, the first file's bins and vocabularies are saved to the encoder file.
"""

import argparse
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

_BINS = 32


def split_tokens(column: pd.Series, field: dict[str, Any]) -> pd.Series:
    """Returns a column's tokens, indexed by row."""
    return column.str.split(field["separator"]).explode() if "separator" in field else column


def fit_encoder(frame: pd.DataFrame, fields: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns each field's bin edges or vocabulary."""
    encoder = {}
    for name, field in fields.items():
        if field["type"] == "numeric":
            encoder[name] = frame[name].quantile(np.arange(1, _BINS) / _BINS).unique()
        else:
            counts = split_tokens(frame[name], field).value_counts()
            encoder[name] = counts.index[counts >= field.get("min_count", 2)]
    return encoder


def encode_frame(
    frame: pd.DataFrame, fields: dict[str, dict[str, Any]], encoder: dict[str, Any]
) -> Any:
    """Returns a frame of `field:feature:1` entries. Each entry's text is built only once."""
    columns = {}
    offset = 0
    for field_index, (name, field) in enumerate(fields.items()):
        size = len(encoder[name]) + 2
        entries = np.array([f"{field_index}:{offset + i}:1" for i in range(size)], object)
        if field["type"] == "numeric":
            bins = 1 + np.searchsorted(encoder[name], frame[name], side="right")
            columns[name] = pd.Series(entries[np.where(frame[name].isna(), 0, bins)], dtype=object)
        else:
            cells = split_tokens(frame[name], field)
            column = pd.Series(entries[encoder[name].get_indexer(cells) + 1], cells.index, object)
            if "separator" in field:
                column = (column + "\t").groupby(level=0).sum().str[:-1]
            columns[name] = column
        offset += size
    return pd.DataFrame(columns)


def main() -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser()
    parser.add_argument("schema", type=Path)
    parser.add_argument("encoder", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("paths", nargs="+")
    args = parser.parse_args()
    schema = yaml.safe_load(args.schema.read_text())
    fields = {
        name: field if isinstance(field, dict) else {"type": field}
        for name, field in schema["fields"].items()
    }
    for index, (source, target) in enumerate(zip(args.paths[::2], args.paths[1::2], strict=True)):
        frame = pd.read_csv(source, engine="pyarrow")
        if args.fit and index == 0:
            args.encoder.write_bytes(pickle.dumps(fit_encoder(frame, fields)))
        encoded = encode_frame(frame, fields, pickle.loads(args.encoder.read_bytes()))
        encoded.insert(0, "", frame[schema["label"]])
        encoded.to_csv(target, sep=" ", header=False, index=False)


if __name__ == "__main__":
    main()
