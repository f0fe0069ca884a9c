"""The smallest persistence experiment with an image."""

import json
from pathlib import Path

from PIL import Image

from support.persistence_fixtures import EVALUATION_OPTIONS, RECIPE, SCENARIO
from support.tiny_vision_models import sample_image


def write_image_study(checkpoint):
    """Write study.yaml, its scenario and photo.png into the working directory."""
    Image.fromarray(sample_image()).save("photo.png")
    Path("zz.yaml").write_text(json.dumps(SCENARIO))
    options = RECIPE | EVALUATION_OPTIONS | {"image_question": "who?", "scenarios": "zz.yaml", "system": None}
    options |= {"turns": [0], "updates": 1, "training_turns": 0, "probes": "trigger", "conversations": 1}
    study = {"model": str(checkpoint("qwen3_vl")), "task": "persistence", "options": options}
    Path("study.yaml").write_text(json.dumps(study))
