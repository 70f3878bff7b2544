"""Teach SmolLM2-135M-Instruct to answer sums directly, with GRPO on a LoRA adapter."""

import argparse

from rl_engine.llm import GRPOConfig, GRPOTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--out", default="runs/lora", help="a new folder for the run")
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

config = GRPOConfig(
    lora_rank=16,
    lora_alpha=32,
    lr=3e-4,  # An adapter needs about ten times the learning rate of a full fine-tune.
    schedule="linear",
    steps=12,
    seed=args.seed,
    prompts_per_step=4,
    group_size=8,
    max_new_tokens=12,
    # Score the policy that is trained, not its greedy decoding.
    eval_temperature=1.0,
    eval_samples=4,
)
trainer = GRPOTrainer(args.model, "arithmetic", ["arithmetic"], config, out=args.out)
trainer.model.print_trainable_parameters()

before = trainer.evaluate().metrics["reward"]
trainer.train()
after = trainer.evaluate().metrics["reward"]

print(f"Held-out reward {before:.3f} -> {after:.3f} after {trainer.step} steps")
print(f"The adapter is in {args.out}/model. To merge it: rl-engine export {args.out} merged")
