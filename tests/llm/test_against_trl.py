"""Our trainers' losses and gradients beside TRL's, on the same weights and the same batch."""

import datasets
import pytest
import torch
import trl
from torch.nn.utils.rnn import pad_sequence

from tests.llm import methods, naive, tiny

pytestmark = pytest.mark.slow

PLAIN = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def theirs(name, folder, model, rows, arguments=None, **settings):
    config = getattr(trl, f"{name}Config")(str(folder / "trl"), **PLAIN, **settings)
    made = getattr(trl, f"{name}Trainer")(
        model=model,
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
        **arguments or {},
    )
    made.current_gradient_accumulation_steps = 1
    made.model.train()
    return made


def padded(samples, **per_token):
    """A rollout as TRL's losses take it."""
    batch = {
        key: pad_sequence(x, batch_first=True).float().detach() for key, x in per_token.items()
    }
    for part, side in (("prompt", "left"), ("completion", "right")):
        ids = [torch.tensor(sample[f"{part}_ids"]) for sample in samples]
        batch[f"{part}_ids"] = pad_sequence(ids, True, padding_side=side)
        batch[f"{part}_mask"] = pad_sequence(
            list(map(torch.ones_like, ids)), True, padding_side=side
        )
    return batch


def assert_agree(loss, model, metrics, seen):
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    naive.assert_same_gradients(seen.gradients, naive.gradients(model))


@pytest.mark.parametrize(
    ("preset", "ours", "settings"),
    [
        ("grpo", {}, {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False}),
        ("grpo", {"kl_importance": True}, {"loss_type": "grpo", "beta": 0.04}),
        ("dr-grpo", {}, {"loss_type": "dr_grpo"}),
        ("dapo", {"overlong_tokens": 0}, {"loss_type": "dapo", "epsilon_high": 0.28}),
        ("dapo", {"overlong_tokens": 0, "mask_truncated": True, "seed": 2}, {"epsilon_high": 0.28}),
        (
            "gspo",
            {"clip_low": 0.3, "clip_high": 0.4},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"}
            | {"epsilon": 0.3, "epsilon_high": 0.4},
        ),
        ("cispo", {"clip_high": 0.3}, {"loss_type": "cispo", "epsilon_high": 1.3}),
    ],
)
def test_the_second_update_of_each_preset(preset, ours, settings, tmp_path):
    start = tiny.save(tmp_path / "start")  # TRL loads a reference by its name
    methods.model().save_pretrained(start)
    ours |= {"updates_per_rollout": 2, "micro_batch_tokens": 40, "lr": 2e-3, "group_size": 4}
    ours["minibatches"] = 1
    metrics, seen, samples = methods.run(preset, tmp_path / "run", **ours)
    samples = [sample for sample in samples[1] if sample.get("trained", True)]
    assert 0 < metrics[1]["clip_fraction"] < 1
    assert {sample["finish_reason"] for sample in samples} == {"stop", "length"}

    rewards = torch.tensor([sample["reward"] for sample in samples]).view(2, 4)
    advantages = rewards - rewards.mean(1, keepdim=True)
    if preset != "dr-grpo":
        advantages /= rewards.std(1, keepdim=True) + 1e-6  # TRL's own epsilon is 1e-4
    old = methods.logprobs(methods.model(), samples)
    batch = padded(samples, old_per_token_logps=old, ref_per_token_logps=old)
    if ours.get("mask_truncated"):
        batch["tool_mask"] = torch.tensor([[s["finish_reason"] == "stop"] for s in samples])
    count = (batch["completion_mask"] * batch.get("tool_mask", 1)).sum()
    batch |= {"advantages": advantages.flatten(), "num_items_in_batch": count}
    settings |= {"temperature": 0.7, "max_completion_length": 7}
    peer = theirs("GRPO", tmp_path, start, tiny.PROMPTS, {"reward_funcs": tiny.spread}, **settings)
    peer.model.load_state_dict(seen[1].weights)
    assert_agree(peer._compute_loss(peer.model, batch), peer.model, metrics[1], seen[1])


def test_rloo(tmp_path):
    _, seen, samples = methods.run("rloo", tmp_path / "run", kl_coef=0.3, lr=1e-2)
    samples, model = samples[2], seen[1].model(methods.model())
    own, reference = (methods.logprobs(x, samples) for x in (model, methods.model()))
    kl = torch.stack([(a - b).sum() for a, b in zip(own, reference, strict=True)]).detach()
    assert kl.abs().max() > 0.3
    rewards = (torch.tensor([sample["reward"] for sample in samples]) - 0.3 * kl).view(2, 3)
    advantages = rewards - (rewards.sum(1, keepdim=True) - rewards) / 2
    batch = padded(samples) | {"advantages": advantages.flatten().float()}
    batch["old_logps"] = torch.stack([x.sum() for x in own]).float().detach()
    arguments = {"reward_funcs": tiny.spread}
    peer = theirs("RLOO", tmp_path, model, tiny.PROMPTS, arguments, beta=0.0, temperature=0.7)
    peer._compute_loss(peer.model, batch).backward()
    # Its loss has one ratio for a whole completion, so only the gradients are comparable.
    naive.assert_same_gradients(seen[1].gradients, naive.gradients(model))


def as_chat(row):
    roles = dict.fromkeys(row, "assistant") | {"prompt": "user"}
    return {key: [{"role": roles[key], "content": text}] for key, text in row.items()}


@pytest.mark.parametrize(
    "rows",
    [
        methods.COMPLETIONS,
        list(map(as_chat, methods.COMPLETIONS)),
        [{"text": row["prompt"]} for row in methods.COMPLETIONS],
    ],
    ids=["completions", "chats", "text"],
)
def test_sft(rows, tmp_path):
    settings = {"steps": 1, "prompts_per_step": len(rows), "micro_batch_tokens": 40}
    metrics, seen, _ = methods.run("sft", tmp_path / "run", data=rows, **settings)
    peer = theirs("SFT", tmp_path, methods.model(), rows)
    loss = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
    assert_agree(loss, peer.model, metrics[0], seen[0])


@pytest.mark.parametrize(
    ("ours", "settings", "rows"),
    [
        ({"micro_batch_tokens": 16}, {}, methods.PAIRS),
        ({"packing": False}, {}, list(map(as_chat, methods.PAIRS))),
        ({"loss": "hinge", "beta": 0.2}, {"loss_type": ["hinge"], "beta": 0.2}, methods.PAIRS),
        ({"loss": "ipo"}, {"loss_type": ["ipo"]}, methods.PAIRS),
        (
            {"sft_coef": 0.3, "micro_batch_tokens": 50},
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.3]},
            methods.PAIRS,
        ),
    ],
)
def test_dpo(ours, settings, rows, tmp_path):
    ours |= {"prompts_per_step": len(rows), "lr": 5e-4}
    metrics, seen, _ = methods.run("dpo", tmp_path / "run", data=rows, **ours)
    model, reference = seen[1].model(methods.model()), {"ref_model": methods.model()}
    peer = theirs("DPO", tmp_path, model, rows, reference, **settings)
    loss = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
    assert_agree(loss, peer.model, metrics[1], seen[1])
    logged = peer._metrics["train"]
    assert metrics[1]["margin"] == pytest.approx(logged["rewards/margins"][0], rel=1e-3)
    assert metrics[1]["accuracy"] == pytest.approx(logged["rewards/accuracies"][0])
