"""A standard tf.Transform pipeline: an analyzer for each column, and one Example for each row.

tf_transform.py SCHEMA TRAIN_CSV OUTPUT
"""

import sys
from pathlib import Path
from typing import Any

import apache_beam as beam
import tensorflow as tf
import tensorflow_transform as tft
import tensorflow_transform.beam as tft_beam
import yaml
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from tfx_bsl.public import tfxio


def main(schema_path: str, train: str, output: str) -> None:
    """Analyzes and transforms one file."""
    schema = yaml.safe_load(Path(schema_path).read_text())
    fields = {
        name: field if isinstance(field, dict) else {"type": field}
        for name, field in schema["fields"].items()
    }
    spec = {
        name: tf.io.VarLenFeature(tf.float32 if field["type"] == "numeric" else tf.string)
        for name, field in fields.items()
    } | {schema["label"]: tf.io.FixedLenFeature([], tf.int64)}

    def preprocessing_fn(inputs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: tft.bucketize(inputs[name], 32)
            if field["type"] == "numeric"
            else tft.compute_and_apply_vocabulary(
                inputs[name], frequency_threshold=field.get("min_count", 2), num_oov_buckets=1
            )
            for name, field in fields.items()
        } | {"label": inputs[schema["label"]]}

    with open(train) as file:
        columns = file.readline().strip().split(",")
    source = tfxio.CsvTFXIO(
        train,
        columns,
        schema=tft.DatasetMetadata.from_feature_spec(spec).schema,
        skip_header_lines=1,
        telemetry_descriptors=["benchmark"],
    )
    with beam.Pipeline(FnApiRunner()) as pipeline, tft_beam.Context(f"{output}/tmp"):
        rows = pipeline | source.BeamSource(), source.TensorAdapterConfig()
        encoded, transform_fn = rows | tft_beam.AnalyzeAndTransformDataset(
            preprocessing_fn, output_record_batches=True
        )
        encoded | tft_beam.EncodeTransformedDataset() | beam.io.WriteToTFRecord(f"{output}/train")
        transform_fn | tft_beam.WriteTransformFn(f"{output}/transform")


if __name__ == "__main__":
    main(*sys.argv[1:])
