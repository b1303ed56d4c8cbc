"""Deterministic pseudo-random numbers that depend on a row, not on the worker that processes it."""

import enum

import numpy as np

# 2**64 divided by the golden ratio.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


class HashSalt(enum.IntEnum):
    """The salt of `hash_uniform`. A row's numbers for two salts are independent."""

    NEGATIVES = 1
    SAMPLE = 2
    # Holdout number i uses HOLDOUT + 2i and HOLDOUT + 2i + 1.
    HOLDOUT = 3


def mix_bits(numbers: np.ndarray) -> np.ndarray:
    """Maps uint64 to uint64 bijectively, with SplitMix64's finalizer."""
    bits = numbers + _GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def to_unit_interval(bits: np.ndarray) -> np.ndarray:
    """Maps uint64 to [0, 1), keeping the 53 bits that a float64 holds exactly."""
    return (bits >> np.uint64(11)) / 2.0**53


def hash_uniform(ordinals: np.ndarray, salt: int) -> np.ndarray:
    """Returns a uniform number in [0, 1) for each row's ordinal or hash."""
    return to_unit_interval(mix_bits(ordinals.astype(np.uint64) + np.uint64(salt << 56)))


def compute_golden_sequence(ordinals: np.ndarray) -> np.ndarray:
    """Returns a low-discrepancy sequence: any consecutive ordinals cover [0, 1) evenly."""
    return to_unit_interval((ordinals.astype(np.uint64) + np.uint64(1)) * _GOLDEN_GAMMA)
