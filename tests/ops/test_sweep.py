"""Every row of the case table against float64, over shapes, options and layouts.

Each case has its own number of threads, guard pages around its buffers, and signals arriving.

KANCIL_SWEEP_CASES     the number of cases, shared among the rows
KANCIL_SWEEP_SEED      picks other cases
KANCIL_SWEEP_JOURNAL   a file that gets a line before each case, to tell which one crashed
KANCIL_TEST_THREADS    the device's threads, which are otherwise drawn for each case
KANCIL_TEST_PRECISION  float32 or bfloat16
"""

import math
import os
import random

import hypothesis
import pytest

from ops.calls import KERNELS, LAYOUTS
from ops.harness import THREADS, Setting, check
from ops.table import BY_NAME

pytestmark = pytest.mark.sweep

CASES = int(os.environ.get("KANCIL_SWEEP_CASES", 2000))
SEED = os.environ.get("KANCIL_SWEEP_SEED", "0")
JOURNAL = os.environ.get("KANCIL_SWEEP_JOURNAL", os.devnull)
ROWS = list(BY_NAME.values())
#: Bounds for the number of threads. Large teams are slow on a small machine, so they are the rarer.
TEAMS = (2, 4, 4, 4, 4, 8, 16, 64)


def setting_for(call, seed):
    """Drawn without Hypothesis, which would take as long over it as over the call."""
    rng, leaves = random.Random(seed), call.differentiable()
    some = tuple(rng.sample(leaves, rng.randint(1, len(leaves))))
    return Setting(
        kernels=rng.choice(KERNELS),
        layouts=tuple(rng.choices(LAYOUTS, k=rng.choice([1, len(call.arguments) + 1]))),
        seed=seed,
        wanted=some if rng.random() < 0.25 else None,
        consume=rng.random() < 0.25,
        threads=THREADS or rng.randint(1, rng.choice(TEAMS)),
        hostile=True,
        # Few cases are large enough for Winograd to be the cheapest.
        winograd=rng.randint(1, 100) if "dilation" in call.options and rng.random() < 0.3 else 0,
    )


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_agrees_with_float64(row):
    seeds, failed = random.Random(f"{SEED} {row.name}"), []

    @hypothesis.seed(f"{SEED} {row.name}")
    @hypothesis.settings(
        max_examples=math.ceil(CASES * row.share / sum(other.share for other in ROWS)),
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    @hypothesis.given(row.calls)
    def sweep(call):
        # After a failure the setting stays, while Hypothesis shrinks the call.
        seed = failed[0] if failed else seeds.getrandbits(32)
        setting = setting_for(call, seed)
        hypothesis.note(setting)
        with open(JOURNAL, "a") as journal:
            print(f"check(BY_NAME[{row.name!r}], {call}, {setting})", file=journal)
        failed.append(seed)
        check(row, call, setting)
        failed.pop()

    sweep()
