import numpy as np
import pytest

from ffm_model.models.links import InverseLink


@pytest.mark.parametrize(
    "link",
    [InverseLink("sigmoid"), InverseLink("identity", 3, 100), InverseLink("exp", 0.5, 2, -9, 9)],
)
def test_invert_recovers_the_logits(link):
    logits = np.array([-4, 0, 2.5])
    np.testing.assert_allclose(link.invert(link.apply_to_array(logits)), logits, atol=1e-9)


def test_invert_clips_the_bounds_of_the_range_and_rejects_what_is_outside():
    outputs = np.array([0, 1, -0.1, 1.1, np.inf])
    np.testing.assert_array_equal(InverseLink("sigmoid").invert(outputs), [-16, 16, *[np.nan] * 3])
    logits = InverseLink("exp", lower=-9).invert(outputs[[0, 2, 4]])
    np.testing.assert_array_equal(logits, [-9, np.nan, np.nan])
