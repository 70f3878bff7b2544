"""A database between samplers and a trainer: Redis or MongoDB."""

from rl_engine.distributed.store.config import StoreConfig
from rl_engine.distributed.store.connection import connect
from rl_engine.distributed.store.protocol import MAX_BYTES, Backlog, Store, Unreachable

__all__ = ["MAX_BYTES", "Backlog", "Store", "StoreConfig", "Unreachable", "connect"]
