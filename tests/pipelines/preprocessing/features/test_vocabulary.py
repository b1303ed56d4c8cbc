import collections
import weakref

import numpy as np
import pyarrow as pa
import pytest

from pipelines.preprocessing.features.vocabulary import Sketch, TokenCounts


def count_tokens(tokens):
    counter = collections.Counter(tokens)
    return TokenCounts(pa.array(list(counter), pa.string()), np.array(list(counter.values()), int))


def compute_vocabulary(tokens, block_count, min_count, max_count, known=()):
    """Returns the tokens that two workers' sketches lead to, and how many were recounted."""
    sketches = [Sketch(), Sketch()]
    blocks = np.array_split(np.random.default_rng(block_count).permutation(tokens), block_count)
    for index, block in enumerate(blocks):
        sketch = sketches[index % 2].add(
            Sketch.from_counts(count_tokens(block.tolist()), max_count)
        )
        assert sketch.merge().tokens.nbytes <= 8 * 200
    known = pa.array(known, pa.string())
    candidates = sketches[0].add(sketches[1]).find_candidates(min_count, max_count, known)
    recounts = count_tokens(tokens).filter(candidates.contains(count_tokens(tokens).tokens))
    return candidates.choose(recounts, min_count, max_count).to_pylist(), len(recounts.counts)


@pytest.fixture
def small_sketches(monkeypatch):
    monkeypatch.setattr("pipelines.preprocessing.features.vocabulary.MAX_EXACT_BYTES", 1000)
    monkeypatch.setattr("pipelines.preprocessing.features.vocabulary.MIN_CAPACITY", 100)


@pytest.mark.parametrize("max_count", [5, 50])
def test_a_full_sketch_gives_the_same_vocabulary_however_rows_are_split(small_sketches, max_count):
    tokens = [f"t{rank}" for rank in np.random.default_rng(0).zipf(1.3, 20_000)]
    first, *others = (
        compute_vocabulary(tokens, blocks, 2, max_count)[0] for blocks in (1, 3, 50, 400)
    )
    assert len(first) > min(max_count - 1, 20) and others == [first] * 3
    ranked = collections.Counter(tokens).most_common()
    guaranteed = [token for token, occurrences in ranked if occurrences > 1.25 * len(tokens) / 100][
        :max_count
    ]
    assert first[: len(guaranteed)] == guaranteed and len(guaranteed) >= 5
    assert compute_vocabulary(tokens, 3, 2, 2, known=guaranteed[:2])[0] == guaranteed[2:4]


@pytest.mark.parametrize(
    ("distinct_count", "max_count", "expected_count"), [(160, 50, 50), (90, 50, 45), (5000, 30, 30)]
)
def test_long_tokens_that_occur_twice_are_kept_and_few_others_are_recounted(
    small_sketches, distinct_count, max_count, expected_count
):
    urls = [f"https://example.com/{'section/' * 20}{n}" for n in range(distinct_count)]
    chosen, recounted = compute_vocabulary(urls + urls[::2], 20, 2, max_count)
    assert len(chosen) == recounted == expected_count and set(chosen) <= set(urls[::2])


def test_unmerged_counts_are_bounded_and_do_not_retain_their_blocks():
    sketch = Sketch()
    blocks = []
    for _ in range(10_000):
        block = np.arange(100.0)
        blocks.append(weakref.ref(block))
        sketch.add(Sketch.from_counts(TokenCounts(pa.array(block)[:2], np.ones(2, np.int64)), 10))
    del block
    assert all(reference() is None for reference in blocks) and len(sketch.chunks) < 5000
    assert sketch.merge().counts.tolist() == [10_000, 10_000]
