"""What the rows of a matrix's inputs add to its Gram matrix."""

import numpy as np
import pytest

from qvl.calibration.moments import Moments
from qvl_kernels.linear.groups import Groups


def test_a_sink_that_is_added_again_is_shortened_by_the_rows_before_it():
    rows, sink = 2 * np.eye(32, dtype=np.float32)[1:], 1000 * np.eye(32, dtype=np.float32)[:1]
    moments = Moments(rows, Groups.one(31), 1, with_products=True)
    moments.add(rows, Groups.one(31), 1)
    moments.add(sink, Groups.one(1), 1, again=5)
    assert np.diag(moments.products[0]) == pytest.approx([5 * (3 * 2) ** 2] + [2**2] * 31, rel=0.01)


@pytest.mark.filterwarnings("error")
def test_nan_is_kept_for_the_error_that_names_it_and_warns_of_nothing():
    rows = np.full((4, 32), np.nan, np.float32)
    moments = Moments(rows, Groups.one(4), 1, with_products=True)
    with np.errstate(all="ignore"):
        moments.add(rows, Groups.one(4), 1)
    assert np.isnan(moments.squares.sums).all()
