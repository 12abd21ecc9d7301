"""The tasks, by the names that `--task` takes."""

from pathlib import Path

from kancil._cli.classify.training import Classification
from kancil._cli.classify.use import Classifier
from kancil._cli.detect.folders import has_boxes
from kancil._cli.detect.training import Detection
from kancil._cli.detect.use import Detector
from kancil._cli.segment.cases import has_masks
from kancil._cli.segment.training import Segmentation
from kancil._cli.segment.use import Segmenter
from kancil._cli.task import Task, Use
from kancil._cli.trained import Trained

TRAINING: dict[str, type[Task]] = {
    "classify": Classification,
    "segment": Segmentation,
    "detect": Detection,
}
USES: dict[str, type[Use]] = {"classify": Classifier, "segment": Segmenter, "detect": Detector}


def task_of(data: Path | None, model: str | None) -> str:
    if model and model.lower().endswith(".cfg"):
        return "detect"
    if data and has_masks(data):
        return "segment"
    return "detect" if data and not model and has_boxes(data) else "classify"


def use(run: Trained) -> Use:
    if (task := run.settings["task"]) not in USES:
        raise ValueError(f"there is no task {task!r}: upgrade Kancil")
    return USES[task](run)
