"""Encoded positives for the catalog tests."""

import numpy as np

from ffm_model.config.rows import make_rows
from ffm_model.config.schema import Schema
from ffm_model.models.catalog.items import FieldRoles

FIELD_SIZE = 100
FIELDS = {
    "user": "categorical",
    "item": {"type": "categorical", "candidate": True},
    "price": {"type": "numeric", "candidate": True},
}
ROLES = FieldRoles(Schema.load({"task": "retrieval", "fields": FIELDS}), [FIELD_SIZE] * 3)


def make_positives(users, items, prices=2, weights=1):
    """Returns rows of FIELDS, given each feature's index within its field."""
    indices = np.stack(np.broadcast_arrays(users, items, prices), axis=1)
    ones = np.ones(len(indices))
    return make_rows(
        3, ids=indices + FIELD_SIZE * np.arange(3), labels=ones, weights=ones * weights
    )
