"""`rl-engine record DIR`."""

import dataclasses
from pathlib import Path

import tyro

from rl_engine.cli.flags import expand_counts
from rl_engine.datasets import writing
from rl_engine.errors import UserError
from rl_engine.loops import RecordConfig, record
from rl_engine.recipes import registry
from rl_engine.recipes.saved import admit, load, read_env_run, saved_settings
from rl_engine.runs import printable, seed_everything
from rl_engine.runs import trust as trusting


def main(argv: list[str]) -> int:
    argv = expand_counts(argv, {"episodes", "max_steps"})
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
    with trusting.granted(trust):
        method = registry.of_run(run)
    if method.for_language_models:
        raise UserError(f"record needs a policy for an env, and {run} is a run of {method.name}")
    saved = read_env_run(run)
    if (source := saved["env"] if env is None else env) is None:
        raise UserError(
            f"this run does not say where its env ({saved['env_name']}) comes from. Name it with "
            "--env ID or --env file.py:factory"
        )
    settings = saved_settings(run, method)
    config = RecordConfig(
        episodes=episodes,
        seed=seed,
        stochastic=stochastic,
        random_episodes=random_episodes,
        random_actions=random_actions,
        max_steps=settings.run.eval_max_steps if max_steps is None else max_steps,
    )
    made = settings.env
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
            admit(saved, run, "env")
        policy = load(run, best=best, device=device)
    policy.env_config = made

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
