"""Every operation, on every back end, against a reference in fp64."""

import pytest

from tests.kernels.cases.case import assert_equals_reference, of_every_family


@pytest.mark.parametrize("case", of_every_family("CASES"), ids=lambda case: case.name)
def test_an_operation_equals_its_reference(back_end, case):
    assert_equals_reference(back_end, case)
