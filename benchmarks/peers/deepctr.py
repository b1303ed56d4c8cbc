"""Trains DeepCTR-Torch's DeepFM, and prints each epoch's seconds and validation loss as JSON.

    deepctr.py ARRAYS K BATCH_SIZE EPOCHS

ARRAYS is an `.npz` file of `sizes`, and of `train_ids`, `train_labels`, `valid_ids` and
`valid_labels`, where each id counts from the start of its field.
"""

import json
import sys
import time
import types

import numpy as np


def main() -> None:
    """Runs the command line."""
    # Importing it would ask a package index for its newest version.
    stub = types.ModuleType("utils")
    vars(stub)["check_version"] = lambda version: None
    sys.modules["deepctr_torch.utils"] = stub
    from deepctr_torch.inputs import SparseFeat
    from deepctr_torch.models import DeepFM

    arrays = np.load(sys.argv[1])
    k, batch_size, epochs = map(int, sys.argv[2:])
    columns = [SparseFeat(f"f{index}", int(size), k) for index, size in enumerate(arrays["sizes"])]
    model = DeepFM(columns, columns, dnn_hidden_units=(128, 64))
    model.compile("adam", "binary_crossentropy")
    history = []
    for _ in range(epochs):
        started = time.perf_counter()
        model.fit(list(arrays["train_ids"].T), arrays["train_labels"], batch_size, verbose=0)
        seconds = time.perf_counter() - started
        scores = model.predict(list(arrays["valid_ids"].T), 4096)[:, 0].clip(1e-7, 1 - 1e-7)
        loss = -np.log(np.where(arrays["valid_labels"], scores, 1 - scores)).mean()
        history.append({"seconds": seconds, "loss": float(loss)})
    print(json.dumps(history))


if __name__ == "__main__":
    main()
