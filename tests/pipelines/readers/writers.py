"""Writes test files in each input format."""

import json

import fastavro
import tensorflow as tf

_LIST_TYPES = {bytes: "bytes_list", float: "float_list", int: "int64_list"}


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_json(path, rows):
    return write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def make_avro_record(name, **fields):
    members = [{"name": key, "type": field_type} for key, field_type in fields.items()]
    return {"type": "record", "name": name, "fields": members}


def write_avro(path, schema, rows, codec="null"):
    with open(path, "wb") as file:
        fastavro.writer(file, schema, rows, codec, sync_interval=300)
    return path


def serialize_example(**features):
    """Returns a `tf.train.Example` with these lists of values. An empty one is a bytes list."""
    example = tf.train.Example()
    for name, values in features.items():
        list_type = _LIST_TYPES[type(values[0]) if values else bytes]
        getattr(example.features.feature[name], list_type).value.extend(values)
    return example.SerializeToString()


def write_records(path, records):
    with tf.io.TFRecordWriter(str(path)) as writer:
        for record in records:
            writer.write(record)
    return path
