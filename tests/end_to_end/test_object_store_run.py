import yaml

from ffm_model.storage import files
from pipelines import fit, predict, train
from tests.helpers import read_record_rows, write_csv
from tests.retraining_deployment import SCHEMA, make_day_rows


def test_a_run_in_a_store_equals_a_local_one_with_or_without_disk(tmp_path, monkeypatch):
    bucket = f"memory://{tmp_path.name}"
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump(SCHEMA))
    write_csv(tmp_path / "data.csv", make_day_rows(1))
    files.copy(str(tmp_path), bucket)

    def fit_and_predict(root):
        metrics = fit(f"{root}/schema.yaml", f"{root}/*.csv", f"{root}/run", l2=0.02, epochs=2)
        predict(f"{root}/run", f"{root}/data.csv", f"{root}/output/scores.csv")
        return {
            "best": metrics["best"],
            "records": read_record_rows(f"{root}/run", "valid"),
            "scores": files.read(f"{root}/output/scores.csv"),
        }

    expected = fit_and_predict(tmp_path)
    assert fit_and_predict(bucket) == expected
    monkeypatch.setattr("ffm_model.training.data_loader.get_free_disk_bytes", lambda: 0)
    assert train(f"{bucket}/run", l2=0.02, epochs=2)["best"] == expected["best"]
