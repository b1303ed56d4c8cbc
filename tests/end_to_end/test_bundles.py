from pipelines import predict, preprocess
from tests.helpers import MIXED_SCHEMA, make_mixed_rows, read_record_rows, write_csv


def test_blocks_are_not_pickled_and_retried_bundles_change_no_result(
    mixed_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 8000)
    monkeypatch.setattr("pipelines.preprocessing.parts._JOINED_FILES", 2)
    pickled_blocks = []
    monkeypatch.setattr(
        "pipelines.readers.read.ReadBlock.__getstate__", lambda block: pickled_blocks.append(block)
    )
    rows = make_mixed_rows(400, seed=0)
    rows[7]["age"] = "old"
    data = write_csv(tmp_path / "data.csv", rows)

    def preprocess_and_predict(repeat_count):
        run = tmp_path / f"run{repeat_count}"
        beam_args = [f"--direct_runner_bundle_repeat={repeat_count}"]
        manifest = preprocess(MIXED_SCHEMA, data, run, beam_args=beam_args)
        counts = predict(mixed_run, data, run / "scores.csv", beam_args=beam_args)
        assert (manifest.rows.used, counts.used, counts.rejected) == (399, 399, 1)
        outputs = [
            path.read_bytes() for path in [run / "scores.csv", *(run / "rejected").iterdir()]
        ]
        return manifest, counts, read_record_rows(run), read_record_rows(run, "valid"), outputs

    assert preprocess_and_predict(0) == preprocess_and_predict(2)
    assert not pickled_blocks
