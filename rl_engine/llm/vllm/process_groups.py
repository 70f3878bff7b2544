"""Give vLLM process groups of its own, apart from those of the trainer's ranks.

vLLM adopts torch's default group if there is one. Under torchrun the engines would then start
together, exchange pickles, wait for one that has failed, and destroy the trainer's groups as they
shut down. With a table of groups to itself, each engine is the only rank of its own world.
"""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

# torch's `_World` keeps these in the globals of its module, so a second one would share them.
_TABLES = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "tags_to_pg", "pg_to_tag")
# A group is named by its number, and C++ has one registry of names for the whole process.
_FIRST_NUMBER = 10**9


@contextmanager
def private_groups() -> Iterator[None]:
    """Make `torch.distributed` see only vLLM's groups during the block, on every thread."""
    c10d: Any = dist.distributed_c10d
    outer, own = c10d._world, _private_world()
    if outer is own:
        yield
        return
    # Starting a default group overwrites these too.
    kept = sys.excepthook, c10d._backend, c10d._default_pg_init_method
    own.group_count = max(own.group_count, _FIRST_NUMBER)
    c10d._world = own
    try:
        yield
    finally:
        c10d._world = outer
        c10d._update_default_pg(outer.default_pg)  # for the rank in torch's own messages
        sys.excepthook, c10d._backend, c10d._default_pg_init_method = kept
        # Destroying a default group resets the count, and empties the registry that DTensor uses.
        if own.group_count < _FIRST_NUMBER:
            for group, name in outer.pg_names.items():
                c10d._register_process_group(name, group)


@functools.cache
def _private_world() -> Any:
    state: dict[str, Any] = {name: {} for name in _TABLES}
    return type("PrivateWorld", (dist.distributed_c10d._World,), state | {"group_count": 0})()
