"""Infers the label's settings: two classes, clicks out of impressions, or a regression target."""

import collections
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ffm_model.config.errors import FfmError
from ffm_model.config.sections import normalize_name
from ffm_model.decoding.numbers import parse_numbers
from ffm_model.models.tasks.regression import compute_midranks

_POSITIVE_WORDS = {"yes", "y", "t", "true", "1", "click", "clicked", "positive", "pos"}
_IMPRESSIONS_NAME = re.compile(
    r"(?i)impr|imps|views|shows|shown|displays|trials|exposures|requests|sends|sent"
)
_MIN_IMPRESSIONS_CORRELATION = 0.5
# An exponential distribution has a skewness of 2, and a Poisson one with mean 1 has 1.
_MIN_TWEEDIE_SKEWNESS = 1.0


class LabelDraft(NamedTuple):
    """An inferred label. Each inference tolerates 1% of rows that contradict it.

    Attributes:
        settings: The schema's `label`, and its `task` if that is not the default.
        columns: The columns that `settings` use, which cannot also be fields.
        labels: Each row's label, scaled to [0, 1], or NaN if it is unknown.
        comment: What the user should check.
    """

    settings: dict[str, Any]
    columns: list[str]
    labels: np.ndarray
    comment: str = ""


def infer_label(name: str, columns: Mapping[str, pa.Array]) -> LabelDraft:
    """Infers how to read the label column `name`, given every column's cleaned text."""
    numbers, is_non_numeric = parse_numbers(columns[name], None)
    is_present = is_non_numeric | ~np.isnan(numbers)
    is_binary = np.isin(numbers, (-1, 0, 1))
    classes = set(numbers[is_binary])
    if is_binary.sum() > 0.99 * is_present.sum() and len(classes) == 2 and 1 in classes:
        return LabelDraft({"label": name}, [name], np.where(is_binary, numbers == 1, np.nan))
    if is_non_numeric.mean() < 0.01:
        draft = _infer_click_counts(name, numbers, columns) or _infer_regression(name, numbers)
        if draft:
            return draft
    return _infer_classes(name, columns[name].to_pylist(), is_present)


def _infer_click_counts(
    name: str, clicks: np.ndarray, columns: Mapping[str, pa.Array]
) -> LabelDraft | None:
    """Searches for an impressions column: by its name, or else by correlation with `clicks`."""
    is_known = ~np.isnan(clicks)
    if not is_known.any() or np.ptp(clicks[is_known]) == 0 or (clicks[is_known] % 1).any():
        return None
    for candidate in sorted(columns, key=lambda column: not _IMPRESSIONS_NAME.search(column)):
        impressions, _ = parse_numbers(columns[candidate], None)
        is_integer = np.nan_to_num(impressions, posinf=0) % 1 == 0
        is_valid = is_known & (impressions >= clicks) & (clicks >= 0) & is_integer
        if candidate == name or is_valid.sum() < 0.99 * is_known.sum():
            continue
        correlation = 0.0
        if np.ptp(impressions[is_valid]):
            correlation = np.corrcoef(impressions[is_valid], clicks[is_valid])[0, 1]
        is_correlated = correlation > _MIN_IMPRESSIONS_CORRELATION
        if _IMPRESSIONS_NAME.search(candidate) or (is_correlated and (clicks == 0).any()):
            rates = clicks / np.maximum(impressions, 1)
            labels = np.where(is_valid & (impressions > 0), rates, np.nan)
            settings = {"label": {"column": name, "impressions": candidate}}
            return LabelDraft(settings, [name, candidate], labels, "clicks out of impressions")
    return None


def _infer_regression(name: str, numbers: np.ndarray) -> LabelDraft | None:
    """Returns a regression or Tweedie label, unless two values cover nearly every row."""
    is_finite = np.isfinite(numbers)
    values, counts = np.unique(numbers[is_finite], return_counts=True)
    if np.sort(counts)[:-2].sum() <= len(numbers) / 100:
        return None
    labels = np.full(len(numbers), np.nan)
    labels[is_finite] = compute_midranks(numbers[is_finite])
    comment = f"the label has {len(values):,} values; is it a quantity, and not a class?"
    task = "regression"
    if values[0] >= 0 and _compute_skewness(numbers[is_finite]) > _MIN_TWEEDIE_SKEWNESS:
        task = "tweedie"
        comment = (
            "the label is non-negative and skewed; is it a count or an amount, and not a class?"
        )
    return LabelDraft({"label": name, "task": task}, [name], labels, comment)


def _compute_skewness(numbers: np.ndarray) -> float:
    scaled = numbers / np.abs(numbers).max()  # A cube could otherwise overflow.
    return float(np.mean(((scaled - scaled.mean()) / scaled.std()) ** 3))


def _infer_classes(name: str, texts: list[str], is_present: np.ndarray) -> LabelDraft:
    """Returns a label with the spellings of two classes. Raises if there are not two."""
    classes = np.array([normalize_name(text).rstrip(".") for text in texts], object)
    class_counts = collections.Counter(classes[classes != ""]).most_common()
    if len(class_counts) > 2:  # Unless it is one of two classes, a word such as NA means missing.
        class_counts = collections.Counter(classes[is_present]).most_common()
    class_names = [class_name for class_name, _ in class_counts]
    if len(class_names) < 2 or sum(count for _, count in class_counts[2:]) > len(texts) / 100:
        raise FfmError(
            f"The label {name!r} must have two classes, but it has {len(class_names):,}: "
            f"{class_names[:6]}. Choose another column. If it counts clicks, "
            f"write `label: {{column: {name}, impressions: COLUMN}}`."
        )
    negative, positive = sorted(class_names[:2], key=lambda word: word in _POSITIVE_WORDS)
    spellings = {
        key: sorted({texts[row] for row in np.flatnonzero(classes == class_name)})
        for key, class_name in (("positive", positive), ("negative", negative))
    }
    labels = np.where(classes == positive, 1, np.where(classes == negative, 0, np.nan))
    comment = "swap these if they are reversed"
    return LabelDraft({"label": {"column": name} | spellings}, [name], labels, comment)
