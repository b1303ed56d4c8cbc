"""Data and reference scores that the scoring tests share."""

import numpy as np
import pandas as pd
import tensorflow as tf

from tests.helpers import MIXED_SCHEMA, make_mixed_rows, make_raw_tensors

# Rows for MIXED_SCHEMA, with two columns that it does not use.
QUERY_ROWS = pd.DataFrame(make_mixed_rows(1500, seed=5)).assign(
    query=np.arange(1500) % 97, amount=np.arange(1500) / 8
)

USERS = pd.DataFrame({"user": ["u1", "u2"], "device": "phone", "seen_at": "2027-01-09 10:00"})
HOTELS = pd.DataFrame(
    {"hotel": [f"h{index}" for index in range(8)], "city": [*"abababab"], "price": range(50, 58)}
)
HISTORY = pd.DataFrame(
    {
        "user": ["u1", "u1", "u3"],
        "device": ["tablet", "phone", "phone"],
        "seen_at": ["2026-12-01 08:00", "2026-12-02 08:00", "2026-12-03 08:00"],
        "hotel": ["h7", "h6", "h5"],
        "city": ["renamed", "a", "b"],
        "price": [50, 51, 52],
        "click": 1,
    }
)


def score_with_signature(run, rows):
    """Returns the SavedModel's probability for each of `rows`."""
    signature = tf.saved_model.load(run / "model").signatures["serving_default"]
    return signature(**make_raw_tensors(MIXED_SCHEMA, rows))["probability"].numpy()
