"""The table and the players of a self-play run, in its folder and in `eval`. torch loads on use."""

import json
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError

TABLE, PLAYERS = "league.json", "pool.safetensors"


def files(algorithm: Any) -> dict[str, bytes]:
    from torch import contiguous_format

    from rl_engine.loops import policy_file

    standings = algorithm._standings()
    tensors = {
        f"{name}/actor.{key}": x.cpu().clone(memory_format=contiguous_format)
        for name, player in algorithm._players().items()
        for key, x in player.state_dict().items()
    }
    return {
        PLAYERS: policy_file.encode(tensors, {"env_steps": standings["env_steps"]}),
        TABLE: json.dumps(standings, indent=1).encode(),
    }


def weights_of(run: Path, player: str) -> dict[str, Any]:
    """A player's actor, under the keys that a policy's file has for its own."""
    from rl_engine.loops import policy_file

    players: dict[str, dict[str, Any]] = {}
    for name, x in policy_file.read(run.expanduser() / PLAYERS)[0].items():
        owner, _, key = name.partition("/")
        players.setdefault(owner, {})[key] = x
    if player not in players:
        names = sorted(players, key=lambda x: (x.partition("@")[0], len(x), x))
        raise UserError(f"{run} has no player {player!r}. It has {', '.join(names)}")
    return players[player]


def read(run: Path) -> tuple[dict[str, Any], str]:
    """The file's content, and its text. Both are empty until the first save has written it."""
    file = run.expanduser() / TABLE
    try:
        standings = json.loads(file.read_bytes())
        return {"league": standings}, _as_text(standings)
    except FileNotFoundError:
        return {}, ""
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(
            f"cannot read {file}: {error!r}. Resuming the run writes it again from its checkpoint"
        ) from None


def _as_text(standings: dict[str, Any]) -> str:
    """A row for each player, and a column for each learner."""
    players = standings["players"]
    learners = sorted(x["name"] for x in players if x["role"] not in ("past", "fixed"))
    rows = [["player", "rating", *(f"against {name}" for name in learners)]]
    for player in players:
        met = [player["against"].get(name) for name in learners]
        cells = ["{win_rate:.2f} {wins}-{draws}-{losses}".format(**x) if x else "-" for x in met]
        rating = "-" if player["rating"] is None else str(round(player["rating"]))
        rows.append([player["name"], rating, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    title = f"training games up to {standings['env_steps']:,} steps"
    if standings["stages"]:
        title += f", with {standings['stages_passed']} of {standings['stages']} stages passed"
    return "\n".join([f"{title}: win rate and wins-draws-losses", *lines])
