import pytest

from pipelines import FfmError, compare, evaluate, fit, predict
from pipelines.cli.main import main
from pipelines.scoring.compare import _format_summary, _make_verdict
from tests.pipelines.scoring.helpers import QUERY_ROWS


@pytest.fixture(scope="module")
def weak_run(tmp_path_factory):
    """A model without the most predictive fields, and with one that `mixed_run` lacks."""
    schema = {"label": "click", "fields": {"age": "numeric", "amount": "numeric"}}
    run = tmp_path_factory.mktemp("weak")
    fit(schema, QUERY_ROWS[:700], run, QUERY_ROWS[:700], model="linear", epochs=2, smooth=False)
    return run


def test_compare_gives_paired_differences_on_the_rows_that_both_can_score(mixed_run, weak_run):
    rows = QUERY_ROWS.astype({"amount": str})
    rows.loc[3, "amount"] = "lots"
    result = compare(weak_run, mixed_run, rows, "user", "query")
    assert (result["verdict"], result["rows"], result["rejected"]) == ("better", 1499, 1)
    for side, run in (("old", weak_run), ("new", mixed_run)):
        expected = evaluate(run, QUERY_ROWS.drop(3), group="query")
        for name in ("log_loss", "auc", "pr_auc", "gauc", "ndcg", "recall"):
            assert result["metrics"][name][side] == pytest.approx(expected[name])
    assert result["metrics"]["gauc"]["interval"][0] > 0
    assert len(result["slices"]) == 12


def test_the_command_names_the_metrics_that_are_worse(mixed_run, weak_run, tmp_path, capsys):
    path = tmp_path / "rows.csv"
    QUERY_ROWS.to_csv(path, index=False)
    assert main(["compare", str(mixed_run), str(weak_run), f"--input={path}", "--by=age"]) == 0
    summary = capsys.readouterr().out.splitlines()[-1]
    assert "The new model is worse on log_loss" in summary
    assert "also worse on auc" in summary
    assert "pr_auc" in summary


def test_a_better_loss_does_not_hide_the_metrics_that_are_worse():
    verdicts = {"log_loss": "better", "auc": "unclear", "gauc": "worse", "ndcg": "worse"}
    comparisons = {
        name: {"difference": -0.5, "interval": None, "verdict": verdict}
        for name, verdict in verdicts.items()
    }
    result = _make_verdict(100, comparisons, "log_loss")
    assert result["verdict"] == "better"
    assert result["worse_metrics"] == ["gauc", "ndcg"]
    assert _format_summary(result, "log_loss") == (
        "The new model is better on log_loss, which changes by -0.5. But the new model is worse "
        "on gauc, which changes by -0.5; ndcg, which changes by -0.5."
    )


def test_a_column_of_scores_stands_for_the_model_that_gave_them(mixed_run, weak_run):
    rows = QUERY_ROWS.assign(logged=predict(weak_run, QUERY_ROWS)["probability"].astype(float))
    expected = compare(weak_run, mixed_run, rows.drop([3, 4]), group="query")["metrics"]
    rows.loc[[3, 4], "logged"] = [float("nan"), 1.5]

    as_old = compare("column:logged", mixed_run, rows, group="query")
    as_new = compare(mixed_run, "column:logged", rows)

    assert (as_old["verdict"], as_new["verdict"], as_old["rejected"]) == ("better", "worse", 2)
    for name in ("log_loss", "auc", "gauc"):
        for side in ("old", "new"):
            assert as_old["metrics"][name][side] == pytest.approx(expected[name][side], abs=1e-4)
    assert as_new["metrics"]["log_loss"]["new"] == pytest.approx(expected["log_loss"]["old"])


def test_a_score_column_must_exist_and_needs_a_model(mixed_run):
    with pytest.raises(FfmError, match="has no column 'logged'"):
        compare("column:logged", mixed_run, QUERY_ROWS)
    with pytest.raises(FfmError, match="only be compared with a model"):
        compare("column:a", "column:b", QUERY_ROWS)


def test_a_score_column_shows_the_decimal_mark(tmp_path):
    rows = {"a": ["u", "v"] * 50, "y": [1, 3] * 50}
    schema = {"label": "y", "task": "regression", "fields": {"a": "categorical"}}
    fit(schema, rows, tmp_path / "run", rows, model="linear")
    (tmp_path / "rows.csv").write_text("a;y;logged\nu;1;1,250\nv;3;2,5\n")
    result = compare("column:logged", tmp_path / "run", tmp_path / "rows.csv")
    assert result["metrics"]["mae"]["old"] == pytest.approx(0.375, abs=1e-5)
