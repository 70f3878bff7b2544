"""Times one mid-sized call of each op, small enough for a laptop. `benchmarks/` has real sizes."""

import statistics
import time

import torch

from rl_engine import ops
from rl_engine.verify import actions, attention, catalog, decoding
from rl_engine.verify.compare import named_outputs
from rl_engine.verify.inputs import Inputs, Maker, tensors

_HEAD: Inputs = {"shape": (2, 128), "width": 128, "vocab": 16_384}
_HEADS: Inputs = {"heads": (8, 2), "dim": 64}
_STATE: Inputs = {"heads": (2, 4), "dims": (64, 64)}
_STATES: Inputs = {"rows": 32, "heads": (2, 4), "dims": (128, 128)}
_BATCH: Inputs = {"rows": 256, "actions": actions.LAYOUT["mixed"]}
SIZES: dict[str, Inputs] = {
    "logprob_entropy": {"shape": (256, 32_768)},
    "linear_logprob_entropy": _HEAD,
    "sample": {"shape": (32, 32_768), "top_p": 0.9},
    "gae": {"shape": (512, 512), "terminations": 0.01},
    "vtrace": {"shape": (512, 512), "terminations": 0.01},
    "group_advantages": {"shape": (512, 16)},
    "policy_loss": {"shape": (256, 1024), "reference": True, "kl_coef": 0.1},
    "linear_policy_loss": _HEAD,
    "attention": attention.group(1024, *[128] * 8) | _HEADS,
    "decode_attention": {"spans": decoding.groups(*[(512, *[64] * 8)] * 4)} | _HEADS,
    "rms_norm": {"shape": (2048, 1024)},
    "add_rms_norm": {"shape": (2048, 1024)},
    "rotary_embedding": {"tokens": 2048, "normed": "qk"} | _HEADS,
    "rotary_embedding_to_cache": {"tokens": 256, "capacity": 4096, "normed": "qk"} | _HEADS,
    "gated_activation": {"shape": (512, 4096)},
    "gated_delta_rule": attention.group(512, *[128] * 4) | _STATE,
    "gated_linear_attention": attention.group(512, *[128] * 4) | _STATE,
    "grouped_linear": {"sizes": (0, 3, 9, 4) * 8, "inputs": 512, "outputs": 512},
    "causal_conv": attention.group(1024, *[128] * 8) | {"channels": 1024, "activation": "silu"},
    "gated_delta_step": _STATES | {"normalize": True},
    "gated_linear_attention_step": _STATES,
    "causal_conv_step": {"rows": 64, "channels": 4096, "activation": "silu"},
    "mlp": {"shape": (256,), "widths": (17, 64, 64, 6), "frozen": ["x"]},
    "sample_actions": _BATCH,
    "action_logprob_entropy": _BATCH,
    "actor_critic_loss": _BATCH | {"normalize_advantages": True, "entropy_coef": 0.01},
    "value_loss": {"shape": (256,)},
    "adam_step": {"shapes": [(64, 17), (64,), (64, 64), (64,), (6, 64), (6,)], "max_norm": 0.5},
}


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def seconds(op: str, device: torch.device) -> float:
    """The median of five warm calls on the selected back end, with backward if there is one."""
    inputs = catalog.TABLES[op].build(Maker(device, dtype_on(device)), **SIZES[op])
    leaves = [x for x in tensors(inputs).values() if x.requires_grad]

    def once() -> float:
        start = time.perf_counter()
        outputs = named_outputs(getattr(ops, op)(**inputs)).values()
        if trained := [x for x in outputs if x.requires_grad]:
            torch.autograd.grad(trained, leaves, [torch.ones_like(x) for x in trained])
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(7)][2:])
