import shutil

import numpy as np
import pytest

from ffm_model.export.model import Model
from ffm_model.models.score import RowMajorBatch, compute_logits
from ffm_model.models.weights import (
    count_slots,
    make_factorization_parameters,
    make_factorization_weights,
)
from ffm_model.training.loop import TrainingLoop
from ffm_model.training.optimizer import TrainingState, make_initial_accumulators
from ffm_model.training.smoothing import SmoothingBasis
from pipelines import evaluate, preprocess, train
from tests.helpers import assert_same_weights, make_random_problem, write_csv


@pytest.mark.parametrize("shape", ["plain", "values", "multi"])
@pytest.mark.parametrize("kind", ["ffm", "fm", "linear"])
def test_lifting_and_folding_keep_every_score(kind, shape):
    weights, _, rows = make_random_problem(5, 3, count_slots(kind, 5), shape, num_rows=200, size=9)
    basis = SmoothingBasis.from_sample([9] * 5, [False, True, False, False, False], rows)
    assert basis.field_sizes[1] > 10
    plain, expanded = (
        RowMajorBatch.from_rows(rows),
        RowMajorBatch.from_rows(basis.expand_rows(rows)),
    )
    accumulators = make_factorization_weights(
        *(
            sums * 3
            for sums in make_initial_accumulators(
                make_factorization_parameters(0, 0), 5, 45
            ).values()
        )
    )

    lifted = basis.expand_state(TrainingState(weights, accumulators))
    np.testing.assert_allclose(
        compute_logits(lifted.weights, expanded), compute_logits(weights, plain), atol=1e-5
    )
    np.testing.assert_allclose(
        basis.collapse_state(lifted).accumulators["latent"], accumulators["latent"], rtol=1e-5
    )

    rng = np.random.default_rng(1)
    trained = make_factorization_weights(
        *(rng.normal(0, 0.4, np.shape(a)).astype("f4") for a in lifted.weights.values())
    )
    folded = basis.collapse_state(lifted._replace(weights=trained)).weights
    np.testing.assert_allclose(
        compute_logits(folded, plain), compute_logits(trained, expanded), atol=1e-5
    )


@pytest.fixture(scope="module")
def trending(tmp_path_factory):
    """A run with many bins and few rows, whose logit is the product of two numbers."""
    directory, rng = tmp_path_factory.mktemp("trending"), np.random.default_rng(0)
    for name, count in (("train.csv", 600), ("valid.csv", 4000)):
        a, b = rng.uniform(-2, 2, (2, count))
        labels = rng.random(count) < 1 / (1 + np.exp(-a * b))
        rows = [{"y": int(y), "a": x, "b": z} for y, x, z in zip(labels, a, b, strict=True)]
        write_csv(directory / name, rows)
    field = {"type": "numeric", "edges": np.linspace(-1.9, 1.9, 39).tolist()}
    schema = {"label": "y", "fields": {"a": field, "b": field}}
    preprocess(schema, directory / "train.csv", directory / "run", directory / "valid.csv")
    return directory


@pytest.mark.parametrize("more", [{}, {"backend": "xla", "epochs": 5}])
def test_smoothing_finds_a_trend_and_exports_the_model_that_was_validated(trending, more):
    plain = train(trending / "run", l2=0.02)["best"]["valid_loss"]
    smooth = train(trending / "run", l2=0.02, smooth=True, **more)["best"]["valid_loss"]
    assert smooth < plain * 0.95
    exported = evaluate(trending / "run", trending / "valid.csv")["log_loss"]
    assert exported == pytest.approx(smooth, rel=1e-5)


def test_a_smooth_run_resumes_to_the_same_weights(trending, tmp_path, monkeypatch):
    run = shutil.copytree(trending / "run", tmp_path / "run")
    settings = {"smooth": True, "l2": 0.02, "epochs": 2, "checkpoint_seconds": 0, "refit": True}
    train(run, **settings)
    expected = Model(str(run / "model")).read_weights()

    def save_and_stop(*args, save=TrainingLoop._save_checkpoint):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_save_checkpoint", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            train(run, **settings)
    train(run, **settings)
    assert_same_weights(Model(str(run / "model")).read_weights(), expected)
