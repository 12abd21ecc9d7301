"""Every row of the case table against float64, over shapes, options and layouts.

KANCIL_SWEEP_CASES     the number of cases, shared among the rows
KANCIL_SWEEP_SEED      picks other cases
KANCIL_SWEEP_JOURNAL   a file that gets a line before each case, to tell which one crashed
KANCIL_TEST_THREADS    the device's threads
KANCIL_TEST_PRECISION  float32 or bfloat16
"""

import math
import os

import hypothesis
import pytest
from hypothesis import strategies as st

from ops.calls import KERNELS, LAYOUTS
from ops.harness import Setting, check
from ops.table import ROWS

pytestmark = pytest.mark.sweep

CASES = int(os.environ.get("KANCIL_SWEEP_CASES", 2000))
SEED = os.environ.get("KANCIL_SWEEP_SEED", "0")
JOURNAL = os.environ.get("KANCIL_SWEEP_JOURNAL", os.devnull)


@st.composite
def cases(draw, row):
    call = draw(row.calls)
    layouts, count = st.sampled_from(LAYOUTS), len(call.arguments) + 1
    some = st.lists(st.sampled_from(call.differentiable()), min_size=1, unique=True).map(tuple)
    return call, Setting(
        kernels=draw(st.sampled_from(KERNELS)),
        layouts=draw(st.tuples(*[layouts] * count) | st.tuples(layouts)),
        seed=draw(st.integers(0, 255)),
        wanted=draw(some) if draw(st.integers(0, 3)) == 3 else None,
        consume=draw(st.integers(0, 3)) == 3,
    )


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_agrees_with_float64(row):
    @hypothesis.seed(f"{SEED} {row.name}")
    @hypothesis.settings(
        max_examples=math.ceil(CASES * row.share / sum(other.share for other in ROWS)),
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    @hypothesis.given(cases(row))
    def sweep(case):
        call, setting = case
        with open(JOURNAL, "a") as journal:
            print(f"check(BY_NAME[{row.name!r}], {call}, {setting})", file=journal)
        check(row, call, setting)

    sweep()
