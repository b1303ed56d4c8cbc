"""The packed form in which the transform graph takes a batch of raw columns.

Packing keeps the graph the same size for any number of fields. Text is dictionary-encoded, so
that trimming and lookup run once for each distinct value.

- `cells`: string [num_values], the dictionaries of all text columns, concatenated.
- `cell_columns`: int32 [num_values], the index in `Schema.text_columns` of each value's column.
- `codes`: int32 [batch, num_text_columns], the index in `cells` of each row's values.
- `numbers`: float64 [batch, num_numeric_columns]. If there are `codes`, one row is broadcast.

tf.Transform needs every input to have one element per row, so the first two are ragged there,
with everything in the first row. A schema with no text, or no numbers, omits those inputs.
"""

from ffm_model.config.schema import Schema

# A decimal number, in the syntax that the graph can parse.
NUMBER_PATTERN = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
WEIGHTED_TOKEN_PATTERN = rf"(?s)^.+:{NUMBER_PATTERN}$"
RAGGED_INPUTS = ("cells", "cell_columns")


def get_packed_input_names(schema: Schema) -> list[str]:
    """Returns the names of the packed inputs that the schema's graph takes."""
    names = [*RAGGED_INPUTS, "codes"] if schema.text_columns else []
    if schema.numeric_columns:
        names.append("numbers")
    return names
