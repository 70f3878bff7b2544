"""`rl-engine store ACTION --store URL`."""

import json
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

from rl_engine.cli.flags import choose
from rl_engine.distributed.store import Store, Unreachable, schema
from rl_engine.errors import UserError
from rl_engine.recipes.sampler import StoreAddress, open_store, write_best
from rl_engine.runs import printable

_ACTIONS = {
    "status": "Print the run's counts, backlog and kept weights as JSON.",
    "pause": "Have the trainer and the samplers wait.",
    "resume": "Have them go on after a pause.",
    "stop": "Have the trainer save and exit, and the samplers exit.",
    "best": "Write the weights that validation has kept, for `rl-engine eval` and `load`.",
    "delete": "Delete all that the database holds of a run with no live trainer.",
}


@dataclass(frozen=True, kw_only=True)
class _Best(StoreAddress):
    out: str
    """Each of the weights gets a folder in this one."""


def main(argv: list[str]) -> int:
    action = choose("rl-engine store", "action", _ACTIONS, argv)
    flags: Any = tyro.cli(
        _Best if action == "best" else StoreAddress,
        args=argv[1:],
        prog=f"rl-engine store {action}",
        description=_ACTIONS[action],
    )
    with closing(open_store(flags)) as store:
        try:
            report = _perform(action, store, flags)
        except Unreachable as error:
            raise UserError(str(error)) from None
    print(printable(report))
    return 0


def _perform(action: str, store: Store, flags: Any) -> str:
    notes, name = store.notes(), repr(flags.run_name)
    if schema.run_of(notes) is None:
        raise UserError(f"the store holds no run named {name}; --run-name chooses another")
    if action == "status":
        return json.dumps(_status(store, notes), indent=2)
    if action == "best":
        if not flags.out:
            raise UserError("--out is empty")
        written = write_best(store, Path(flags.out))
        return "\n".join(f"{score.episode_return:12,.2f}  {folder}" for score, folder in written)
    if action == "delete":
        if schema.has_trainer(store):
            raise UserError(f"the run {name} has a trainer. End it first: rl-engine store stop")
        store.clear()
        return f"deleted the run {name}"
    if action != "stop" and notes.get("signal") == "stop":
        raise UserError(f"the run {name} has stopped; `rl-engine resume DIR` starts its trainer")
    store.signal(action)
    return f"told the run {name} to {action}"


def _status(store: Store, notes: dict[str, Any]) -> dict[str, Any]:
    progress = {name: count for name, count in schema.progress(notes).items() if name != "revision"}
    return {
        "trainer": schema.has_trainer(store),
        "signal": notes.get("signal"),
        **progress,
        **store.backlog()._asdict(),
        "kept": [score._asdict() for score in schema.kept(notes)],
        "last_set_aside": {k: note for k, note in sorted(notes.items()) if k.startswith("aside/")},
    }
