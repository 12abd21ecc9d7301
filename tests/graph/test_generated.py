"""Generated networks give the same results recorded and eager, whichever passes run."""

import pytest
from hypothesis import given, settings

from graph.networks import plans
from graph.twins import agree, without
from kancil._graph.passes.options import PASSES


@pytest.mark.sweep
@settings(max_examples=30)
@given(plans)
def test_with_all_passes(plan):
    agree(plan)


@pytest.mark.parametrize("off", [*((name,) for name in PASSES), PASSES], ids="+".join)
@settings(max_examples=6)
@given(plan=plans)
def test_with_passes_off(off, plan):
    with without(*off):
        agree(plan)


@pytest.mark.parametrize("setting", [{"kernels": "onednn"}, {"threads": 2}], ids=str)
@settings(max_examples=5)
@given(plan=plans)
def test_on_other_devices(setting, plan):
    agree(plan, **setting)
