"""The gate and the selection of a candidate, on arrays."""

import math

import numpy as np
import pytest

from ffm_model.config.retraining import GateConfig
from ffm_model.config.schema import Schema
from pipelines import FfmError
from pipelines.retraining.gate import Reference, check_candidate, check_loss, compare_losses
from pipelines.retraining.plan import COLD, PREVIOUS_CONFIG, WARM
from pipelines.retraining.selection import Selector
from pipelines.retraining.waivers import Waivers
from tests.pipelines.retraining.samples import draw_labels, score_binary
from tests.retraining_deployment import SCHEMA

GATE = GateConfig()
LOGITS, NOISE = np.random.default_rng(0).normal(size=(2, 40_000))
LABELS = draw_labels(LOGITS, np.random.default_rng(1))
BEST = score_binary(LOGITS, LABELS)
SLIGHTLY_WORSE = score_binary(LOGITS + 0.12 * NOISE, LABELS)
MUCH_WORSE = score_binary(LOGITS + 0.6 * NOISE, LABELS)


def make_waivers(*names):
    return Waivers(names, Schema.load(SCHEMA))


def select(candidates, waivers=None, **options):
    return Selector(GATE, waivers or make_waivers(), **options).select(candidates, mean_label=0.5)


def test_the_standard_error_is_that_of_the_paired_differences():
    differences = MUCH_WORSE.losses - BEST.losses
    independent_error = differences.std(ddof=1) / math.sqrt(len(differences))
    standard_error = compare_losses(MUCH_WORSE, BEST).standard_error
    assert 0.999 * independent_error <= standard_error < 1.6 * independent_error


def test_the_allowance_for_sampling_error_has_bounds():
    indices = np.arange(0, len(LABELS), 200)
    worse = MUCH_WORSE.take(indices)
    best = BEST.take(indices)
    assert not check_loss(worse, Reference("best", best), GATE)
    assert check_loss(worse, Reference("best", best, max_allowance=0), GATE).check == "loss"
    assert check_loss(MUCH_WORSE, Reference("best", BEST), GATE).check == "loss"
    assert not check_loss(MUCH_WORSE, Reference("best", BEST, min_allowance=0.2), GATE)


def test_miscalibration_fails_unless_the_reference_shares_it():
    shifted = score_binary(LOGITS + 0.5, LABELS)
    failures = check_candidate(shifted, [Reference("other", MUCH_WORSE)], GATE)
    assert [failure.check for failure in failures] == ["calibration"]
    assert not check_candidate(shifted, [Reference("other", shifted)], GATE)


def test_a_significantly_better_warm_start_wins_unless_a_rebuild_is_due():
    candidates = {COLD: SLIGHTLY_WORSE, WARM: BEST}
    assert select(candidates) == (WARM, None, [])
    assert select(candidates, prefers_challenger=True) == (COLD, None, [])


def test_a_warm_start_does_not_win_by_sampling_error():
    indices = np.arange(0, len(LABELS), 200)
    candidates = {COLD: MUCH_WORSE.take(indices), WARM: BEST.take(indices)}
    assert candidates[WARM].loss < candidates[COLD].loss
    assert select(candidates).winner == COLD


@pytest.mark.parametrize("baseline", [WARM, PREVIOUS_CONFIG])
def test_the_baseline_wins_if_the_challenger_fails(baseline):
    selection = select({COLD: MUCH_WORSE, baseline: BEST}, prefers_challenger=True)
    assert (selection.winner, selection.rejected) == (baseline, COLD)
    assert [failure.check for failure in selection.failures] == ["loss"]


def test_nothing_wins_if_every_candidate_is_worse_than_the_champion_or_the_base_rate():
    champion = Reference("the champion", BEST)
    assert select({COLD: MUCH_WORSE, WARM: MUCH_WORSE}, champion=champion).winner is None
    [failure] = select({COLD: score_binary(NOISE, LABELS)}).failures
    assert "the base rate" in failure.reason


def test_a_waiver_lets_the_challenger_win_and_is_recorded():
    waivers = make_waivers("loss", "size")
    candidates = {COLD: MUCH_WORSE, PREVIOUS_CONFIG: BEST}
    assert select(candidates, waivers, prefers_challenger=True).winner == COLD
    assert waivers.used == ["loss"]


def test_a_waiver_must_name_a_check():
    with pytest.raises(FfmError, match="no check 'field:y'"):
        make_waivers("field:y")
