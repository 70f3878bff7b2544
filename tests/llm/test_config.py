import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("steps", 2.5),
        ("steps", True),
        ("lr", "1e-5"),
        ("lr", float("nan")),
        ("lr", -1.0),
        ("group_size", 1),
        ("temperature", 0),
        ("top_p", 0),
        ("top_k", 0),
        ("stop_strings", "</answer>"),
        ("stop_strings", ["a", ""]),
        ("micro_batch_tokens", 0),
        ("shuffle", "no"),
        ("rollout", "other"),
        ("betas", [0.9]),
        ("betas", [0.9, 1.0]),
        ("dual_clip", 1.0),
        ("correction_bounds", (2.0, 1.0)),
        ("keep_checkpoints", 0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(UserError, match=f"^{name} must be .*, got "):
        GRPOConfig(**{name: value})


def test_a_config_survives_json():
    config = GRPOConfig(steps=np.int64(3), lr=np.float32(0.5), reward_weights=[1, 0.35])
    assert GRPOConfig(**json.loads(json.dumps(dataclasses.asdict(config)))) == config
    assert config.reward_weights == (1.0, 0.35)


@pytest.mark.slow
def test_the_objectives_load_without_transformers():
    code = "import sys, rl_engine.llm.objectives; print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
