"""The runs that a GPU must carry out: every method, and the options that take other paths."""

import json
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).parents[2]
CARTPOLE, GRID, GOALS = "CartPole-v1", "GridWorld-v0", "BitFlip-v0"
DRIFT, MIXED, PIXELS = (f"{_ROOT}/tests/loops/tasks.py:{x}" for x in ("Drift", "Mixed", "Pixels"))
ENTITIES = f"{_ROOT}/examples/pick_entity.py:PickNearest"
SHIFTS, SIGNAL, TURNS = (
    f"{_ROOT}/tests/cooperative/games.py:{x}" for x in ("Shifts", "Signal", "Turns")
)
NIM, RAID = (f"{_ROOT}/tests/league/games.py:{x}" for x in ("Nim", "Raid"))
_SCRIPTED = json.dumps([{"opponent": f"{_ROOT}/tests/league/games.py:takes_one", "win_rate": 1}])

# The tests put the episodes or the run of a small policy for the case's env in place of these.
DATA, RUN = "<data>", "<run>"


class Case(NamedTuple):
    method: str
    label: str
    env: str
    settings: dict

    def __str__(self):
        return f"{self.method}-{self.label}"


def case(method, label, env=None, **settings):
    return Case(method, label, env, settings)


_NORMALIZED = {"normalize_observations": True, "normalize_rewards": True, "frame_stack": 2}
_GRU = {"recurrent": "gru", "memory_size": 4, "sequence_length": 3}
_LSTM = {**_GRU, "recurrent": "lstm"}
_SETS = {"entities": "units", "entity_size": 4, "entity_heads": 2}

# One for each method of a single agent. These are also given an env on the device.
SINGLE_AGENT = [
    case("ppo", "plain", CARTPOLE),
    case("a2c", "plain", DRIFT),
    case("reinforce", "plain", CARTPOLE),
    case("impala", "plain", GRID),
    case("dqn", "plain", CARTPOLE),
    case("ddpg", "plain", DRIFT),
    case("td3", "plain", DRIFT),
    case("sac", "plain", DRIFT),
    case("bc", "plain", GRID, data=DATA),
    case("iql", "plain", DRIFT, data=DATA),
    case("cql", "plain", DRIFT, data=DATA),
    case("td3-bc", "plain", DRIFT, data=DATA),
    case("gail", "plain", CARTPOLE, data=DATA),
    case("dreamer", "plain", GRID),
]

# Where the env's own tensors matter, so these too run with an env on the host and on the device.
ENV_OPTIONS = [
    case("ppo", "lstm-normalized-rnd", MIXED, **_LSTM, **_NORMALIZED, bonus="rnd"),
    case("ppo", "images-counts", PIXELS, frame_stack=2, bonus="count"),
    case("ppo", "pointer", ENTITIES, **_SETS, pointer="actions"),
    case("ppo", "init-from", DRIFT, init_from=RUN),
    case("dqn", "priorities", GRID, prioritized=True, n_step=2, dueling=True, double=True),
    case("dqn", "hindsight", GOALS, hindsight="future"),
    case("dqn", "device-replay", GOALS, hindsight="final", buffer_on="device", prioritized=True),
    case("sac", "normalized-rnd", DRIFT, **_NORMALIZED, bonus="rnd", buffer_on="device"),
    case("ddpg", "noises", DRIFT, exploration=("ornstein-uhlenbeck", "parameter-noise")),
    case("bc", "teacher", MIXED, teacher=RUN),
    case("gail", "normalized", DRIFT, data=DATA, **_NORMALIZED, absorbing=True),
]

OTHER_OPTIONS = [
    case("ppo", "stages", MIXED, autoregressive=True, privileged="where", target_kl=1.0),
    case("ppo", "quantiles", DRIFT, value_head="quantile", atoms=3, discount_heads=2, squash=True),
    case("ppo", "categorical", GRID, value_head="categorical", adaptive_kl=0.01, kl_coef=0.1),
    case("impala", "gru", DRIFT, **_GRU, state_dependent_std=True),
    case("reinforce", "no-baseline", MIXED, baseline=False, **_GRU),
    case("dqn", "categorical", GRID, value_head="categorical", exploration="boltzmann"),
    case("dqn", "quantiles", CARTPOLE, value_head="quantile", atoms=3, discount_heads=2),
    case("td3", "images-disk", PIXELS, frame_stack=2, buffer_on="disk", prioritized=True),
    case("sac", "discrete", GRID, bonus="count"),
    case("sac", "flow", DRIFT, flow_layers=1, critics=3, target_critics=2),
    case("sac", "init-from", DRIFT, init_from=RUN),
    case("bc", "teacher-data", DRIFT, teacher=RUN, data=DATA, buffer_on="device"),
    case("bc", "teacher-gru", GRID, teacher=RUN, **_GRU, frame_stack=2),
    case("bc", "lstm", MIXED, data=DATA, **_LSTM, normalize_observations=True),
    case("iql", "discrete", GRID, data=DATA, buffer_on="device", n_step=2),
    case("cql", "discrete", GRID, data=DATA),
    case("gail", "images", PIXELS, data=DATA),
    case("dreamer", "images", PIXELS, buffer_on="device"),
]

# Their envs are PettingZoo's, which are always on the host.
MULTI_AGENT = [
    case("ippo", "plain", SHIFTS),
    case("ippo", "turns-gru", TURNS, **_GRU, share_parameters=False),
    case("mappo", "plain", SIGNAL),
    case("mappo", "normalized-lstm", SHIFTS, **_LSTM, **_NORMALIZED),
    case("mat", "plain", SHIFTS),
    case("mat", "reals", SIGNAL),
    case("vdn", "plain", SHIFTS),
    case("qmix", "plain", SHIFTS),
    case("qmix", "device-replay", SHIFTS, buffer_on="device", prioritized=True, burn_in=1),
    case("self-play", "plain", NIM),
    case("self-play", "script", NIM, stages=_SCRIPTED),
    case("self-play", "league-gru", RAID, **_GRU, scheme="league"),
]

IN_ENVS = SINGLE_AGENT + ENV_OPTIONS + OTHER_OPTIONS + MULTI_AGENT

# In the place of an env, these name a model of tests/llm/tiny.py. By default a GPU uses bf16.
LANGUAGE_MODELS = [
    case("grpo", "plain", "llama"),
    case("grpo", "lora-kl", "llama", lora_rank=2, kl_coef=0.1, gradient_checkpointing=True),
    case("grpo", "multimodal-kl", "gemma3", precision="fp32", kl_coef=0.1, ref_sync_every=1),
    case("llm-ppo", "plain", "llama"),
    case("llm-ppo", "own-critic", "llama", critic="copy", kl_target=0.1),
    case("dpo", "plain", "llama"),
    case("sft", "plain", "llama"),
    case("grpo", "nf4", "llama", lora_rank=2, quantize="nf4", kl_coef=0.1),
    case("sft", "8-bit-adam", "llama", optimizer="adamw-8bit"),
    case("dpo", "card-without-bf16", "llama"),
]

# These add nothing to a checkpoint, so they are only trained.
LANGUAGE_MODEL_OPTIONS = [
    case("grpo", "padded", "gpt2", packing=False, top_k=9, correction="token_truncate"),
    case("grpo", "hybrid", "qwen3_5", objective="gspo", updates_per_rollout=2, minibatches=2),
    case("grpo", "experts", "qwen3_moe", advantage_scale="tokens", top_p=0.9),
    case("grpo", "tools", "phi", chat=True, max_turns=2, max_new_tokens=90, precision="fp32"),
    case("grpo", "reward-model", "llama"),
    case("dpo", "lora-padded", "llama", lora_rank=2, packing=False, sft_coef=0.1),
    case("sft", "recomputed", "mistral3", gradient_checkpointing=True, micro_batch_tokens=32),
    case("llm-ppo", "bf16-base", "llama", lora_rank=2, critic="copy"),
    case("grpo", "fp16", "llama", precision="fp16", lora_rank=2, quantize="nf4"),
    case("grpo", "offloaded", "llama", lora_rank=2, offload_activations=True),
    case("grpo", "small-cache", "llama", group_size=4, max_new_tokens=24, cache_tokens=64),
    case("grpo", "split-groups", "llama", group_size=4, micro_batch_tokens=16),
]
