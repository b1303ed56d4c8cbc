import pytest

from ffm_model.config.history import EvaluationStep, History


def make_history(losses, **options):
    steps = [EvaluationStep(rows=10, seconds=1, train_loss=1, valid_loss=loss) for loss in losses]
    return History(checks_per_epoch=2, checks=steps, **options)


@pytest.mark.parametrize(
    ("losses", "expected"),
    [([1, 2, 3], False), ([5, 1, 2, 3], True), ([5, 1, 2, 2], False), ([5, 4, 3, 4], False)],
)
def test_a_loss_increase_needs_two_consecutive_steps_after_the_first_epoch(losses, expected):
    assert make_history(losses).is_cost_rising() == expected


def test_training_stalls_when_recent_epochs_bring_no_improvement():
    history = make_history([4, 3, 3, 3.5])
    assert history.has_stalled(1)
    assert not history.has_stalled(0) and not history.has_stalled(2)
    assert not make_history([4, 3, 2, 3.5]).has_stalled(1)


def test_the_best_step_is_not_before_the_minimum_length():
    assert make_history([1, 4, 3, 5]).best_step_count == 1
    assert make_history([1, 4, 3, 5], min_length=2).best_step_count == 3


def test_the_smoothed_cost_averages_over_an_epoch():
    assert make_history([1, 9, 3, 3]).compute_smoothed_cost(1) == 3
