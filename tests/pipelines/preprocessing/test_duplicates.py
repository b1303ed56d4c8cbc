import numpy as np
import pytest

from pipelines.preprocessing.duplicates import RowIdentities, find_duplicates
from pipelines.runtime.hashing import mix_bits

ROW_COUNT = 30_000


def draw_events(content_count, positive_rates):
    """Returns [rows, 3] independent events: an id, a content and a label."""
    rng = np.random.default_rng(0)
    contents = rng.integers(content_count, size=ROW_COUNT)
    labels = rng.random(ROW_COUNT) < np.take(positive_rates, contents % 2)
    return np.stack([np.arange(ROW_COUNT), contents, labels], axis=1)


def shuffle(events):
    return np.random.default_rng(1).permutation(events)


def get_keys(events, rate):
    """Returns each row's key, or None if no duplicates are found."""
    _, contents, labels = events.T
    hashes = mix_bits(contents.astype(np.uint64))
    rows = RowIdentities.from_hashes(hashes, np.arange(len(events)), labels * 1.0)
    row_sample = rows.take(np.random.default_rng(2).random(len(events)) < rate)
    duplicates = find_duplicates(rows.sample_groups(rate), row_sample, rate)
    return duplicates and duplicates.get_keys(rows)


def count_pairs(first, second):
    return len(set(zip(first.tolist(), second.tolist(), strict=True)))


@pytest.mark.parametrize("rate", [1, 0.2])
@pytest.mark.parametrize("content_count", [20, 300, 6000, 40_000])
@pytest.mark.parametrize("positive_rates", [(0.3, 0.3), (0.1, 0.9), (0.001, 0.02), (0, 1)])
def test_natural_repeats_are_not_duplicates(content_count, positive_rates, rate):
    assert get_keys(draw_events(content_count, positive_rates), rate) is None


@pytest.mark.parametrize("sort_columns", [[1], [1, 2]])
def test_natural_repeats_that_are_adjacent_by_sorting_are_not_duplicates(sort_columns):
    events = draw_events(6000, (0.01, 0.99))
    assert get_keys(events[np.lexsort(events[:, sort_columns].T)], 1) is None


@pytest.mark.parametrize("reorder", [np.asarray, shuffle])
@pytest.mark.parametrize("period", [10_000, 3000])
@pytest.mark.parametrize("positive_rates", [(0.1, 0.9), (0.02, 0.02)])
def test_a_report_that_lists_the_same_keys_every_day_has_no_duplicates(
    period, positive_rates, reorder
):
    contents = np.arange(ROW_COUNT) % period
    labels = np.random.default_rng(0).random(ROW_COUNT) < np.take(positive_rates, contents % 2)
    assert get_keys(reorder(np.stack([contents, contents, labels], axis=1)), 1) is None


ORDERED_DUPLICATION = {
    "a range": lambda events: np.concatenate([events, events[4000:7000]]),
    "batches": lambda events: np.concatenate(
        [np.tile(batch, (1 + batch[0, 0] % 3, 1)) for batch in np.split(events, 300)]
    ),
    "a join": lambda events: events.repeat(1 + events[:, 0] % 4, axis=0),
    "positives": lambda events: events.repeat(1 + events[:, 2], axis=0),
}


@pytest.mark.parametrize("rate", [1, 0.2])
@pytest.mark.parametrize("positive_rates", [(0.3, 0.3), (0, 1)])
@pytest.mark.parametrize("content_count", [3000, 10**9])
@pytest.mark.parametrize("kind", ORDERED_DUPLICATION)
def test_duplicates_share_a_key_and_natural_repeats_do_not(
    kind, content_count, positive_rates, rate
):
    events = ORDERED_DUPLICATION[kind](draw_events(content_count, positive_rates))
    keys = get_keys(events, rate)
    separated_count = count_pairs(events[:, 0], keys) - ROW_COUNT
    assert separated_count <= 0.03 * (len(events) - ROW_COUNT)
    assert len(np.unique(keys)) > 0.99 * ROW_COUNT


@pytest.mark.parametrize(("content_count", "step"), [(10**9, 20), (50_000, 2), (50_000, 1)])
def test_shuffled_duplicates_share_a_key(content_count, step):
    events = draw_events(content_count, (0.2, 0.4))
    events = shuffle(np.concatenate([events, events[::step]]))
    assert count_pairs(events[:, 0], get_keys(events, 1)) == ROW_COUNT


@pytest.mark.parametrize("rate", [1, 0.2])
def test_among_duplicates_a_frequent_row_is_still_split(rate):
    events = draw_events(10**9, (0.2, 0.2))
    events[:500, 1] = 7
    events = shuffle(events.repeat(2, axis=0))
    assert len(np.unique(get_keys(events, rate)[events[:, 1] == 7])) == 1000
