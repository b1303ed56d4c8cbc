"""A small nested event log, which the tests write in every format."""

import bz2

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import write_csv
from tests.pipelines.readers.writers import make_avro_record, write_avro, write_json

EVENT_SCHEMA = {
    "label": "y",
    "fields": {
        "user.id": "categorical",
        "items.sku": {"type": "categorical", "separator": "|"},
        "price": "numeric",
    },
}
FLAT_SCHEMA = {"label": "y", "fields": {"a": "categorical", "x": "numeric"}}
AVRO_SCHEMA = make_avro_record(
    "event",
    y="int",
    user=["null", make_avro_record("user", id=["null", "long"])],
    items={"type": "array", "items": make_avro_record("item", sku="string")},
    price=["null", "double"],
    extra={"type": "map", "values": ["null", "int", "string"]},
)


def make_events(count=300):
    return [
        {
            "y": n % 2,
            "user": None if n % 7 == 0 else {"id": 2**60 + n % 5},
            "items": [{"sku": f"é{n % 3 + offset}"} for offset in range(n % 3)],
            "price": None if n % 11 == 0 else n // 2 if n < 150 else n / 4,
            "extra": {"k": "v"},
        }
        for n in range(count)
    ]


def flatten_event(row):
    skus = "|".join(item["sku"] for item in row["items"])
    user = row["user"] and row["user"]["id"]
    return {"y": row["y"], "user.id": user, "items.sku": skus, "price": row["price"]}


def write_every_format(directory):
    rows = make_events()
    table = write_csv(directory / "a.csv", list(map(flatten_event, rows)))
    lines = write_json(directory / "a.jsonl", rows)
    pq.write_table(pa.Table.from_pylist(rows), directory / "a.parquet", 50)
    (directory / "a.bz2").write_bytes(bz2.compress(table.read_bytes()))
    for codec in ("zstd", "lz4"):
        with pa.CompressedOutputStream(directory / f"a.{codec}", codec) as file:
            file.write(lines.read_bytes())
    write_json(directory / "flat.jsonl", map(flatten_event, rows))
    for codec in ("null", "deflate", "bzip2"):
        write_avro(directory / f"{codec}.avro", AVRO_SCHEMA, rows, codec)
    return sorted(directory.iterdir())
