"""Teach SmolVLM-256M-Instruct to count the circles among other shapes, with GRPO."""

import argparse
import random
import re
from typing import Any

from PIL import Image, ImageDraw

from rl_engine.llm import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "How many circles are there? Answer with a number."
COLOURS = "red", "green", "blue", "orange", "purple"
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
# The pictures are small, so one tile of 64 tokens shows all that is in them.
PROCESSOR = {"do_image_splitting": False}


def make_rows(count: int, seed: str) -> list[dict[str, Any]]:
    """Return rows with one to five circles and up to three squares, on a grid of 3 by 3."""
    draw, rows = random.Random(seed), []
    for i in range(count):
        image = Image.new("RGB", (240, 240), "white")
        pen, circles = ImageDraw.Draw(image), 1 + i % 5
        for shape, cell in enumerate(draw.sample(range(9), circles + draw.randint(0, 3))):
            size = draw.randint(40, 60)
            x, y = (80 * place + draw.randint(4, 76 - size) for place in divmod(cell, 3))
            paint = pen.ellipse if shape < circles else pen.rectangle
            paint((x, y, x + size, y + size), fill=draw.choice(COLOURS))
        content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
        prompt = [{"role": "user", "content": content}]
        rows.append({"prompt": prompt, "images": [image], "circles": circles})
    return rows


def right_count(completions: list[Any], circles: list[int]) -> list[float]:
    """Give 1 if the first number in the answer is right, whether in digits or as a word."""
    rewards = []
    for (message,), count in zip(completions, circles, strict=True):
        found = re.search(rf"\d+|\b({'|'.join(NUMBERS)})\b", message["content"].lower())
        rewards.append(float(found is not None and found[0] in (str(count), NUMBERS[count])))
    return rewards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--out", default="runs/count-shapes", help="a new folder for the run")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    config = GRPOConfig(
        steps=args.steps,
        lr=1e-5,
        schedule="linear",
        seed=args.seed,
        prompts_per_step=5,
        group_size=8,
        max_new_tokens=4,
        processor_kwargs=PROCESSOR,
        # Score the policy that is trained, not its greedy decoding.
        eval_temperature=1.0,
        eval_samples=8,
    )
    data, held_out = make_rows(5 * args.steps, f"train {args.seed}"), make_rows(60, "held out")
    trainer = GRPOTrainer(args.model, data, [right_count], config, eval_data=held_out, out=args.out)

    before = trainer.evaluate().metrics["reward"]
    trainer.train()
    after = trainer.evaluate().metrics["reward"]
    print(f"Held-out reward {before:.3f} -> {after:.3f} after {trainer.step} steps")


if __name__ == "__main__":
    main()
