"""The tolerance that follows from measured rounding."""

import math

import pytest

from graph_proposer.selfcheck.rounding import Error, first_fault, widened


@pytest.mark.parametrize(
    ("size", "perturbed", "is_fault"),
    [
        (0.09, [0.01, 0.02], False),
        (0.11, [0.01, 0.02], True),
        (1.0, [0.1, 0.5], True),  # five times that would pass unrelated tensors
        (1.04, [0.1, 1.05], False),  # as measured for a sound draft with outliers
        (0.11, [0.02, math.inf], True),
        (math.inf, [0.1, 1.4], True),
    ],
)
def test_an_error_is_held_to_what_perturbing_does(size, perturbed, is_fault):
    errors = widened([Error("states", size, 0.016)], ([Error("states", each, 0)] for each in perturbed))
    assert (first_fault(errors) is not None) == is_fault
