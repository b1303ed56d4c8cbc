import pytest

from ffm_model.config.history import EvaluationStep
from ffm_model.evaluation.summary import list_findings
from ffm_model.models.tasks.binary import Binary
from ffm_model.models.tasks.regression import Regression

RATES = {"train_missing": 0, "valid_missing": 0, "train_unseen": 0, "valid_unseen": 0}
METRICS = {
    "base_loss": 0.5,
    "rows": {"read": 2000, "rejected": 0},
    "fields": {"site": RATES | {"importance": 0.1}, "user": RATES | {"importance": 0.9}},
}


def make_evaluation(low_mean, high_mean, valid_loss=0.4, valid_auc=None):
    calibration = [
        {"weight": 90, "observed": low_mean, "predicted": low_mean},
        {"weight": 10, "observed": high_mean, "predicted": high_mean + 0.1},
    ]
    return EvaluationStep(
        rows=1, seconds=0, train_loss=0, valid_loss=valid_loss, valid_auc=valid_auc,
        calibration=calibration,
    )  # fmt: skip


def test_a_binary_summary_gives_lift_calibration_accuracy_and_fields():
    assert list_findings(Binary(), METRICS, make_evaluation(0.1, 0.6, valid_auc=0.75)) == [
        "In the 10% of rows with the highest predictions, the positive rate is 60%, 4 times the "
        "overall 15%. They account for 40% of all positives.",
        "The average prediction is 16%, and the actual positive rate is 15%.",
        "Given one positive and one negative row, the model ranks the positive higher 75.0% of "
        "the time (AUC). Guessing would give 50%.",
        "Its prediction error (log loss) is 20.0% lower than that of predicting the average.",
        "Its predictions depend most on 'user' and 'site'.",
    ]


@pytest.mark.parametrize(
    ("low_mean", "high_mean", "expected"),
    [
        (-1, 9, "is 9.00, against 0.00 overall."),
        (1e9, 1e9 + 1, "is 1,000,000,001.0, 1 times the overall 1,000,000,000.1."),
        (0.001, 0.011, "is 0.0110, 5.5 times the overall 0.00200."),
    ],
)
def test_lift_is_readable_for_labels_of_any_sign_and_offset(low_mean, high_mean, expected):
    assert expected in list_findings(Regression(), METRICS, make_evaluation(low_mean, high_mean))[0]


def test_a_summary_warns_of_a_useless_model_and_of_data_issues():
    fields = METRICS["fields"] | {"user": RATES | {"importance": 0.9, "valid_unseen": 0.8}}
    metrics = METRICS | {"rows": {"read": 2000, "rejected": 7}, "fields": fields}
    text = " ".join(list_findings(Binary(), metrics, make_evaluation(0.1, 0.1, valid_loss=0.51)))
    assert "no lower than that of predicting the average" in text
    assert "7 of the 2,000 input rows could not be used" in text
    assert "'user' is unseen in 80% of the validation rows" in text
