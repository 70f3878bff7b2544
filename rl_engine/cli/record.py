"""`rl-engine record DIR`."""

import dataclasses
from pathlib import Path

import tyro

from rl_engine import recipes
from rl_engine.cli._counts import spelt_out
from rl_engine.errors import UserError
from rl_engine.loops import RecordConfig
from rl_engine.recipes import _saved
from rl_engine.runs import printable, read_config, seed_everything
from rl_engine.runs import trust as trusting


def main(argv: list[str]) -> int:
    argv = spelt_out(argv, {"episodes", "max_steps"})
    return tyro.cli(
        _record, args=argv, prog="rl-engine record", config=(tyro.conf.FlagCreatePairsOff,)
    )


def _record(
    run: Path,
    /,
    out: str | None = None,
    dataset_id: str | None = None,
    episodes: int = RecordConfig.episodes,
    seed: int = RecordConfig.seed,
    stochastic: bool = False,
    best: bool = False,
    random_episodes: float = 0.0,
    random_actions: float = 0.0,
    env: str | None = None,
    num_envs: int | None = None,
    max_steps: int | None = None,
    device: str = "cpu",
    trust: bool = False,
) -> int:
    """Write episodes of a run's policy as a Minari dataset.

    Args:
        run: The run's folder.
        out: A new folder for the dataset; by default `dataset` in the run's folder.
        dataset_id: In place of a folder, an id such as cartpole/expert-v0 among Minari's own.
        episodes: How many episodes to play.
        seed: Episode i has this seed plus i.
        stochastic: Draw the actions, rather than take the likeliest.
        best: Take the best policy of the run's periodic evaluations.
        random_episodes: The share of the episodes in which every action is uniformly random.
        random_actions: In the others, the chance that an action is.
        env: An id or file.py:factory to use in place of the run's.
        num_envs: How many episodes to play at once; as in training by default.
        max_steps: Cut an episode short here; the run's eval_max_steps by default.
        device: A torch device to run the weights on.
        trust: Let a run folder that came from elsewhere run the code that it names.
    """
    from rl_engine.datasets import writing

    if (algorithm := read_config(run).get("algorithm")) not in recipes.IN_ENVS:
        raise UserError(f"record needs a policy for an env, and {run} is a run of {algorithm}")
    saved = _saved.description(run)
    if (source := saved["env"] if env is None else env) is None:
        raise UserError(
            f"this run does not say where its env ({saved['env_name']}) comes from. Name it with "
            "--env ID or --env file.py:factory"
        )
    setup = _saved.settings(saved, run)
    config = RecordConfig(
        episodes=episodes,
        seed=seed,
        stochastic=stochastic,
        random_episodes=random_episodes,
        random_actions=random_actions,
        max_steps=setup.run.eval_max_steps if max_steps is None else max_steps,
    )
    made = setup.env
    if num_envs is not None:
        workers = max(min(made.workers, num_envs), 0)
        made = dataclasses.replace(made, num_envs=num_envs, workers=workers)
    if out == "":
        raise UserError("--out is empty")
    if dataset_id is None:
        folder = run / "dataset" if out is None else Path(out)
    elif out is None:
        folder = writing.local_folder(dataset_id)
    else:
        raise UserError("give --out or --dataset-id, not both")
    writing.check_free(folder)
    with trusting.granted(trust):
        if env is None:
            _saved.admit(saved, run, "env")
        policy = _saved.load(run, best=best, device=device)
    policy.env_config = made

    from rl_engine.loops import record

    seed_everything(seed)  # for an env that draws from the global generators
    result = record(policy, source, folder, **dataclasses.asdict(config))
    cut = f", of which {result.cut_short} cut short" if result.cut_short else ""
    print(
        printable(
            f"wrote {folder}: {episodes:,} episodes{cut}, {sum(result.lengths):,} steps, "
            f"return {result.mean:,.2f} +- {result.std:,.2f}"
        )
    )
    return 0
