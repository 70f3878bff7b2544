"""Teach SmolLM2-135M-Instruct to use a calculator, in a few minutes on a CPU.

The model does not call tools by itself, so a short SFT run shows it two ways to answer: from memory
and with the tool. GRPO then learns which of them gets the reward.
"""

import argparse
import itertools
import json
import operator
import random
import re
import sys
from pathlib import Path
from typing import Any

from rl_engine.errors import UserError
from rl_engine.llm import Evaluation, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer, evaluate
from rl_engine.runs import printable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# This names the tool, so the trainer adds no description of it. SFT teaches the format of a call.
SYSTEM = {"role": "system", "content": "You have a tool, calc."}


def calc(expression: str) -> int:
    """Work out a sum, difference or product.

    Args:
        expression: Two whole numbers and an operator, such as 12*34.
    """
    # The model wrote this text, so it is parsed and never given to eval.
    if not (match := re.fullmatch(r"(\d+) *([-+*]) *(\d+)", expression.strip())):
        raise ValueError("write two numbers and one of + - *")
    return OPERATORS[match[2]](int(match[1]), int(match[3]))


def correct(completions: list[list[dict[str, Any]]], answer: list[str]) -> list[float]:
    """Give 1 if the last number in the model's last message is the answer."""
    numbers = (re.findall(r"\d+", chat[-1]["content"].replace(",", "")) for chat in completions)
    return [float(found[-1:] == [right]) for found, right in zip(numbers, answer, strict=True)]


def problem(expression: str) -> dict[str, Any]:
    question = {"role": "user", "content": f"What is {expression}?"}
    return {"prompt": [SYSTEM, question], "answer": str(calc(expression))}


def demonstration(expression: str, with_tool: bool) -> dict[str, Any]:
    row = problem(expression)
    call = json.dumps({"name": "calc", "arguments": {"expression": expression}})
    use = [
        {"role": "assistant", "content": f"<tool_call>{call}</tool_call>"},
        {"role": "tool", "content": row["answer"]},
    ]
    answer = {"role": "assistant", "content": row["answer"]}
    completion = [*use, answer] if with_tool else [answer]
    return {"messages": row["prompt"] + completion}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="the folder (default: a new runs/calculator-N)")
    args = parser.parse_args()
    folders = (Path(f"runs/calculator-{n}") for n in itertools.count(1))
    out = args.out or next(folder for folder in folders if not folder.exists())

    pairs = random.Random(0).sample([*itertools.combinations(range(12, 100), 2)], 200)
    products = [f"{a}*{b}" for a, b in pairs]
    held_out = [problem(product) for product in products[:40]]
    shown = [demonstration(product, i % 2 == 0) for i, product in enumerate(products[40:100])]
    practice = [problem(product) for product in products[100:]]

    warm_up = SFTConfig(
        steps=14, seed=args.seed, prompts_per_step=4, shuffle=False, lr=2e-4, schedule="linear"
    )
    config = GRPOConfig(
        steps=6,
        seed=args.seed,
        prompts_per_step=2,
        group_size=6,
        max_turns=2,
        max_new_tokens=56,
        lr=1e-5,
        # Score the policy that is trained, not its greedy decoding.
        eval_temperature=1.0,
    )

    def score(when: str, model: Any, tokenizer: Any = None) -> float:
        return report(when, evaluate(model, held_out, [correct], config, tokenizer, tools=[calc]))

    before = score("Before", args.model)
    sft = SFTTrainer(args.model, shown, warm_up, out=out / "sft")
    sft.train()
    if sft.stopped_by:
        return 128 + sft.stopped_by
    del sft  # Free the optimiser's memory.
    model = str(out / "sft/model")
    warm = score("After SFT", model)

    trainer = GRPOTrainer(model, practice, [correct], config, out=out / "grpo", tools=[calc])
    trainer.train()
    if trainer.stopped_by:
        return 128 + trainer.stopped_by
    after = score("After GRPO", trainer.model, trainer.tokenizer)
    print(f"Held-out reward {before:.3f} -> {warm:.3f} (SFT) -> {after:.3f} (GRPO)")
    print(f"The model is in {out / 'grpo/model'}")
    return 0


def report(when: str, evaluation: Evaluation) -> float:
    """Print the mean reward and the first few chats."""
    metrics = evaluation.metrics
    calls = f"{metrics['tool_calls']:.2f} calls a sample, {metrics['tool_failures']:.2f} failed"
    print(f"\n{when}: held-out reward {metrics['reward']:.3f}; {calls}")
    for sample in evaluation.samples[:4]:
        question = sample["prompt"].rpartition("What is ")[2].partition("?")[0]
        chat = printable(sample["completion"], one_line=True)
        print(f"  {sample['reward']:.0f}  {question}  {chat}")
    print(flush=True)
    return metrics["reward"]


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
