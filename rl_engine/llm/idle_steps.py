"""Notices when a run's steps learn nothing, and says why."""

from collections.abc import Mapping, Sequence
from typing import Any

EARLY = 3
"""After this many such steps in a row, the run says so."""


def why_idle(lines: Sequence[Mapping[str, Any]], description: Mapping[str, Any]) -> str | None:
    """Why none of these lines of metrics is of a step that learnt anything, or None if one is."""
    config = description["config"]
    # With a baseline from the group, equal rewards give advantages of 0. A KL term then only
    # pulls the model back to where it was.
    by_group = config.get("baseline", "none") != "none" and not any(description["custom"].values())
    only_rewards = by_group and not config["entropy_coef"]

    def is_flat(line: Mapping[str, Any]) -> bool:
        return line.get("flat_groups") == 1 and (only_rewards or line.get("grad_norm") == 0)

    if not lines or not all(is_flat(x) or 0 in (x.get("grad_norm"), x.get("lr")) for x in lines):
        return None
    if all(map(is_flat, lines)):
        return (
            "the groups were all flat: the completions of each prompt had equal rewards, so none "
            "was preferred. See samples.jsonl for whether the reward is right, and whether the "
            "prompts are too hard or too easy, or max_new_tokens too low"
        )
    return "the learning rate was 0" if lines[-1].get("lr") == 0 else "the gradient was 0"
