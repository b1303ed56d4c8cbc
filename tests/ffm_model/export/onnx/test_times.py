"""Compares time parsing with that of the transform graph."""

import datetime
import functools
import random

import numpy as np
import pytest
import tensorflow as tf

from ffm_model.decoding import times
from ffm_model.export.onnx.times import parse_times
from tests.ffm_model.export.onnx.helpers import compile_graph

ISO_AND_EPOCH_TEXTS = [
    "2027-01-04",
    "2027/1/4 3:05",
    "2024-02-29T23:59:60.5Z",
    "2027-01-04t03:15:00,25 UTC",
    "1969-12-31 23:00-05",
    "2027-11-30T18:45:09+0930",
    "2027-02-29",
    "1799031600",
    "1.7990316e9",
    "1799031600123.5",
    "14102100",
    "tomorrow",
    "",
]


def mutate_text(text, rng):
    """Deletes a character or replaces it with a digit, which makes many texts ambiguous."""
    index = rng.randrange(len(text))
    return text[:index] + rng.choice(["", str(rng.randrange(10))]) + text[index + 1 :]


@pytest.mark.parametrize(
    "time_format",
    [None, "epoch_ms", "%y%m%d%H", "%Y%m%d%H%M%S%f", "%d%b%Y (%I:%M %p) %z", "%Y-%d-%m"],
)
def test_times_equal_the_transform_graphs(tmp_path, time_format):
    rng = random.Random(0)
    texts = list(ISO_AND_EPOCH_TEXTS)
    for _ in range(300):
        zone = datetime.timezone(datetime.timedelta(minutes=rng.randrange(-900, 900)))
        time = datetime.datetime.fromtimestamp(rng.uniform(0, 3e9), zone)
        text = time.strftime(time_format) if "%" in (time_format or "") else time.isoformat()
        texts += [text, mutate_text(text, rng), mutate_text(mutate_text(text, rng), rng)]
    if time_format == "%Y%m%d%H%M%S%f":
        texts += ["202711223344556"[:length] for length in range(10, 16)]
    parse = compile_graph(
        tmp_path, functools.partial(parse_times, time_format=time_format), texts=object
    )

    expected = times.parse_times(tf.constant(texts), time_format).numpy()

    assert 0.3 < np.isfinite(expected).mean() < 1
    np.testing.assert_allclose(parse(texts=texts), expected, rtol=1e-15)
