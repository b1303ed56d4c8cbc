import numpy as np
import pytest
from sklearn.metrics import log_loss, ndcg_score, roc_auc_score

from ffm_model.evaluation.ranking import GroupedLabels, RankingMetrics
from pipelines import FfmError, evaluate, predict
from pipelines.scoring.measuring import _check_rankable
from tests.helpers import make_mixed_rows, write_csv
from tests.pipelines.scoring.helpers import QUERY_ROWS, score_with_signature


@pytest.fixture(scope="module")
def scored_rows(mixed_run):
    return QUERY_ROWS.join(predict(mixed_run, QUERY_ROWS))


@pytest.fixture(scope="module")
def query_metrics(mixed_run, tmp_path_factory):
    """The metrics of QUERY_ROWS, read as several blocks and shuffled in several partitions."""
    path = write_csv(tmp_path_factory.mktemp("queries") / "a.csv", QUERY_ROWS.to_dict("records"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("pipelines.readers.sources.base.BLOCK_BYTES", 30_000)
        monkeypatch.setattr("pipelines.scoring.groups._PARTITION_BYTES", 30_000)
        return evaluate(mixed_run, path, ["age", "genres", "hour"], "query", 5)


def test_groups_span_blocks_and_partitions(query_metrics, scored_rows):
    groups = [group for _, group in scored_rows.groupby("query")]
    aucs = [roc_auc_score(group.click, group.probability) for group in groups]
    ndcgs = [ndcg_score([group.click], [group.probability], k=5) for group in groups]
    assert query_metrics["groups"] == 97
    assert query_metrics["gauc"] == pytest.approx(np.average(aucs, weights=list(map(len, groups))))
    assert query_metrics["ndcg"] == pytest.approx(np.mean(ndcgs))


def test_slices_bin_numbers_split_lists_and_accept_any_field(query_metrics, scored_rows):
    expected_masks = {
        "age=[20, 30)": scored_rows.age.between(20, 29),
        "genres=Drama": scored_rows.genres.str.contains("Drama"),
        "genres=": scored_rows.genres == "",
        "hour=7": scored_rows.when.str.contains("T07"),
    }
    for name, mask in expected_masks.items():
        assert_slice_matches(query_metrics["slices"][name], scored_rows[mask])


def test_a_numeric_column_outside_the_model_is_sliced_by_decile(mixed_run, scored_rows):
    slices = evaluate(mixed_run, QUERY_ROWS, by="amount")["slices"]
    rows = scored_rows[scored_rows.amount.between(18.75, 37.4)]
    assert_slice_matches(slices["[18.75, 37.5)"], rows)


def assert_slice_matches(metrics, rows):
    assert metrics["rows"] == len(rows)
    assert metrics["log_loss"] == pytest.approx(log_loss(rows.click, rows.probability), rel=1e-4)


def test_evaluate_equals_scikit_learn_overall_and_by_slice(mixed_run, tmp_path, small_blocks):
    rows = make_mixed_rows(300, seed=3, with_edge_cases=True)
    result = evaluate(mixed_run, write_csv(tmp_path / "in.csv", rows), by="user")
    all_scores = score_with_signature(mixed_run, rows)
    all_labels = np.array([row["click"] for row in rows])
    users = np.array([row["user"].strip() for row in rows])
    assert set(result["slices"]) == set(users)
    for metrics, selection in ((result, slice(None)), (result["slices"]["u1"], users == "u1")):
        labels = all_labels[selection]
        scores = all_scores[selection]
        loss = log_loss(labels, scores)
        base_loss = log_loss(labels, np.full(len(labels), labels.mean()))
        assert metrics["rows"] == len(labels)
        assert metrics["log_loss"] == pytest.approx(loss, abs=1e-5)
        assert metrics["normalized_entropy"] == pytest.approx(loss / base_loss, abs=1e-4)
        # Logits within 2 ** -13 may tie, and a tied pair counts as half in the AUC.
        logits = np.log(scores) - np.log1p(-scores)
        may_tie = np.abs(logits[labels == 1, None] - logits[labels == 0]) < 2**-13
        auc = roc_auc_score(labels, scores)
        assert metrics["auc"] == pytest.approx(auc, abs=may_tie.mean() / 2 + 1e-9)


def test_group_metrics_are_rejected_on_positives_only(mixed_run):
    with pytest.raises(FfmError, match="groups of 'query', all the rows have the same label"):
        evaluate(mixed_run, QUERY_ROWS[QUERY_ROWS.click == 1], group="query")


def test_group_metrics_are_rejected_if_each_group_has_one_row():
    grouped = GroupedLabels(np.arange(4), np.array([0.0, 1, 0, 1]), np.ones(4), np.ones(4))
    with pytest.raises(FfmError, match="4 groups of 'query', all the rows have the same label"):
        _check_rankable(RankingMetrics.from_scores(np.arange(4.0), grouped, 10), "query")
