"""Training loops, evaluation and the trained policy."""

from rl_engine.loops.config import OffPolicyConfig, RunConfig
from rl_engine.loops.evaluation import Duel, Evaluation, duel, evaluate
from rl_engine.loops.export import export_onnx
from rl_engine.loops.off_policy_loop import OffPolicy, UpdateCount, off_policy
from rl_engine.loops.offline import Offline
from rl_engine.loops.on_policy_loop import OnPolicy, on_policy
from rl_engine.loops.policy import AgentPolicy, Policy
from rl_engine.loops.recording import RecordConfig, record

__all__ = [
    "AgentPolicy",
    "Duel",
    "Evaluation",
    "OffPolicy",
    "OffPolicyConfig",
    "Offline",
    "OnPolicy",
    "Policy",
    "RecordConfig",
    "RunConfig",
    "UpdateCount",
    "duel",
    "evaluate",
    "export_onnx",
    "off_policy",
    "on_policy",
    "record",
]
