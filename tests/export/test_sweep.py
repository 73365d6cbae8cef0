"""A slice of the sweep. `make sweep` runs all of it."""

import numpy as np
import pytest
from export.packages import both_precisions, export_pure
from export.sweep import check_case
from export.sweep_cases import CASES, REFUSED, draw

from axnt import coreml


@both_precisions
@pytest.mark.parametrize("name", list(CASES)[::19])
def test_against_jax(name, precision, path):
    wrong = check_case(name, path, precision, coreml)
    assert set(wrong) <= ({"wild"} if precision else set()), wrong


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_a_way_out(name, path):
    fn, inputs = REFUSED[name]
    examples = [draw(each, np.random.default_rng(0), "normal") for each in inputs]
    with pytest.raises(coreml.UnsupportedError, match=r"sweep_cases\.py:\d+.*in the app"):
        export_pure(fn, *examples, path=path)
