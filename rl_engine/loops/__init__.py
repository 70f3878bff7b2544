"""Training loops, evaluation and the trained policy. torch loads on first use."""

from typing import TYPE_CHECKING

from rl_engine.lazy import loader
from rl_engine.loops._off_policy import OffPolicy, UpdateCount, off_policy
from rl_engine.loops._on_policy import OnPolicy, on_policy
from rl_engine.loops.config import OffPolicyConfig, RecordConfig, RunConfig
from rl_engine.loops.loop import Loop
from rl_engine.loops.offline import Offline

if TYPE_CHECKING:
    from rl_engine.loops.evaluation import Duel, Evaluation, duel, evaluate
    from rl_engine.loops.export import export_onnx
    from rl_engine.loops.policy import AgentPolicy, Policy
    from rl_engine.loops.recording import record

__all__ = [
    "AgentPolicy",
    "Duel",
    "Evaluation",
    "Loop",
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

__getattr__ = loader(
    __name__,
    {
        "evaluation": ["Duel", "Evaluation", "duel", "evaluate"],
        "export": ["export_onnx"],
        "policy": ["AgentPolicy", "Policy"],
        "recording": ["record"],
    },
)
