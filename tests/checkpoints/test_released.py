"""Checkpoints that a released version wrote load, predict and resume as they did there."""

import numpy as np
import pytest

from checkpoints.scenes import FOLDER, build, outcome


@pytest.mark.parametrize("use_graph", [False, True])
@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.glob("*0.*")))
def test_training_goes_on_as_in_the_release(name, use_graph):
    scene, suffix = name.split("0")
    nets, x = build(scene, use_graph)
    for k, net in enumerate(nets):
        net.load_states(FOLDER / f"{scene}{k}{suffix}", optimizer=net.optimizer)
    with np.load(FOLDER / "outcomes.npz") as released:
        np.testing.assert_allclose(outcome(nets, x), released[scene], 1e-4, 1e-4)
