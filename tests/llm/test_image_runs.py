"""Whole runs on data with images: their losses, their files, resuming, and what they refuse."""

import base64
import dataclasses
import io
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import rl_engine
from rl_engine.cli import main
from rl_engine.errors import UserError
from rl_engine.llm import (
    DPOConfig,
    DPOTrainer,
    PPOConfig,
    PPOTrainer,
    SFTConfig,
    SFTTrainer,
    evaluate,
    image_runs,
)
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.model import loading, multimodal, tokenizer_loading
from rl_engine.llm.objectives.sft import SFT
from tests.llm import naive, tiny, tiny_vision
from tests.llm.tiny_vision import picture

CHAT = [{"role": "user", "content": "what is it?"}]
ROWS = [{"prompt": CHAT, "images": [picture(i)] * (i % 3)} for i in range(6)]
SMALL = {"steps": 2, "prompts_per_step": 2, "lr": 3e-3, "device": "cpu"}


def grpo(out, family="qwen3_vl", data=ROWS, **options):
    options.setdefault("tokenizer", tiny_vision.processor(family))
    return tiny.trainer(out, tiny_vision.model(family), data, **options)


def logprob(model, family, row, completion):
    """The log-probs of a completion's tokens, by plain transformers."""
    root = tiny_vision.prompt(family, pictures=row["images"])
    ids = root.ids + completion
    inputs = dict(root.media.inputs) if root.media else {}
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion)))
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([ids]), **inputs).logits[0]
    return logits[len(root.ids) - 1 : -1].log_softmax(-1)[range(len(completion)), completion]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rollout": "vllm"}, "data row 1 has an image, and images are not sent to vLLM"),
        ({"rollout": "vllm-server", "vllm_url": ("http://127.0.0.1:9",)}, "not sent to vLLM"),
        ({"parallel": "fsdp"}, "--parallel fsdp cannot run images"),
        ({"data": ROWS[:1], "train_vision": True}, "--train-vision has no effect"),
        ({"data": ROWS[:1], "processor_kwargs": {"size": 1}}, "--processor-kwargs has no effect"),
        ({"tokenizer": tiny_vision.tokenizer("qwen3_vl")}, "pass the processor as tokenizer="),
    ],
    ids=range(6),
)
def test_what_cannot_work_is_refused_before_the_model_loads(tmp_path, monkeypatch, options, cause):
    monkeypatch.delattr(loading, "load_model")
    with pytest.raises(UserError, match=cause):
        grpo(tmp_path, **options)


def test_another_models_processor_or_critic_is_refused(tmp_path):
    model, processor = tiny_vision.model("gemma3"), tiny_vision.processor("gemma3")
    with pytest.raises(UserError, match="Use --critic shared or --critic copy"):
        PPOTrainer(model, ROWS, tiny.spread, out=tmp_path, tokenizer=processor, critic=tiny.model())
    model.config.image_token_id += 9
    with pytest.raises(UserError, match="Is it this model's processor"):
        PPOTrainer(model, ROWS, tiny.spread, out=tmp_path, tokenizer=processor)


def test_a_text_model_refuses_images_and_ignores_a_column_of_other_things(tmp_path):
    with pytest.raises(UserError, match="row 1 has an image, but this llama model takes only text"):
        tiny.trainer(tmp_path, data=ROWS)
    rows = [{"prompt": "ab", "image": "python:3.11", "images": '["gone.png"]'}]
    tiny.trainer(tmp_path, data=rows)
    grpo(tmp_path, data=[{"prompt": "ab", "image": "docker://python:3.11"}])
    with pytest.raises(UserError, match=r"gone\.png does not exist"):
        grpo(tmp_path, data=rows)


def test_a_held_out_loss_in_batches_is_that_of_plain_transformers():
    model, processor = tiny_vision.model("gemma3"), tiny_vision.processor("gemma3")
    rows = [{**ROWS[i % 6], "completion": "c" * (1 + i)} for i in range(19)]
    answers = [[*processor.tokenizer.encode(row["completion"]), tiny.EOS] for row in rows]
    each = [logprob(model, "gemma3", *pair) for pair in zip(rows, answers, strict=True)]
    loss = -torch.cat(each).mean()
    metrics = evaluate(model, rows, config=SFTConfig(device="cpu"), tokenizer=processor).metrics
    assert metrics == pytest.approx({"loss": float(loss), "perplexity": float(loss.exp())}, 1e-4)


def test_each_completion_is_sampled_and_scored_with_its_own_images(tmp_path):
    seen = []

    def reward(images, completion_ids):
        seen.extend(images)
        return tiny.spread(completion_ids)

    rows = [{"prompt": CHAT, "images": [picture(i)]} for i in range(18)]
    settings = {"temperature": 1.0, "shuffle": False, "steps": 1, "eval_data": rows}
    trainer = grpo(tmp_path, data=rows, rewards=[reward], **settings)
    held_out = trainer.evaluate()
    assert [x.tobytes() for (x,) in seen] == [row["images"][0].tobytes() for row in rows]
    rewards = torch.tensor([sample["reward"] for sample in held_out.samples])
    assert held_out.metrics["reward"] == pytest.approx(float(rewards.mean()))
    assert held_out.metrics["reward_std"] == pytest.approx(float(rewards.std(correction=0)))
    trainer.train()
    lines, start = naive.read_lines(tmp_path / "samples.jsonl"), tiny_vision.model("qwen3_vl")
    assert len({line["images"][0] for line in lines}) == 2
    # transformers would take a sampled placeholder for another image.
    placeholders = {start.config.image_token_id, start.config.video_token_id}
    plain = [(i, x) for i, x in enumerate(lines) if placeholders.isdisjoint(x["completion_ids"])]
    assert {i // 3 for i, _ in plain} == {0, 1}
    for i, line in plain:
        own = logprob(start, "qwen3_vl", rows[i // 3], line["completion_ids"])
        torch.testing.assert_close(torch.tensor(line["logprobs"]), own, atol=1e-4, rtol=0)


class Asks:
    """An environment whose first words differ within a group."""

    def reset(self, images, **_):
        self.turns = 0
        return "?" * int(torch.randint(3, ()))

    def step(self, action):
        self.turns += 1
        return "go on", len(action) / 9, self.turns == 2


@pytest.mark.slow
def test_a_run_that_ends_inside_a_rollout_resumes_exactly(tmp_path):
    def run(out, steps, **more):
        settings = SMALL | {"steps": steps, "updates_per_rollout": 2, "minibatches": 2}
        settings |= {"group_size": 3, "max_new_tokens": 24, "train_vision": True}
        model, processor = tiny_vision.model("qwen3_vl"), tiny_vision.processor("qwen3_vl")
        config = PPOConfig(**settings, critic="copy", stop_strings=tuple("abcdefgh"))
        inputs = {"out": out, "tokenizer": processor, "environment": Asks}
        PPOTrainer(model, ROWS, None, config, **inputs, **more).train()
        return load_file(out / "model/model.safetensors")

    run(tmp_path / "parts", 1)
    resumed = run(tmp_path / "parts", 3, resume=True)
    torch.testing.assert_close(resumed, run(tmp_path / "whole", 3), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "lora_rank", "train_vision"),
    [("idefics3", None, False), ("qwen3_vl", None, True), ("gemma3", 2, True)],
)
def test_the_encoder_is_trained_only_if_asked(tmp_path, family, lora_rank, train_vision):
    source, run, exported = tiny_vision.save(tmp_path / "m", family), tmp_path / "r", tmp_path / "e"
    rows = [{**row, "chosen": "yes", "rejected": "no"} for row in ROWS]
    config = DPOConfig(**SMALL, lora_rank=lora_rank, train_vision=train_vision)
    trainer = DPOTrainer(source, rows, dataclasses.replace(config, steps=3), out=run)
    trainer.train()
    assert main(["export", str(run), str(exported)]) == 0
    before, after = (
        transformers.AutoModelForImageTextToText.from_pretrained(x) for x in (source, exported)
    )
    moved = {
        name
        for name in multimodal.vision_weights(before)
        if not torch.equal(before.get_parameter(name), after.get_parameter(name))
    }
    for part in (("projector", "merger", "connector"), ("attn",)):
        assert any(word in name for name in moved for word in part) == train_vision
    trained, merged = (logprob(x, family, ROWS[1], [3, 4]) for x in (trainer.model, after))
    torch.testing.assert_close(merged, trained, atol=1e-4, rtol=0)


def test_an_adapter_with_no_layer_in_the_encoder_cannot_train_it(tmp_path):
    config = SFTConfig(lora_rank=2)
    model = loading.load_model(tiny_vision.model("idefics3"), torch.device("cpu"), config)
    with pytest.raises(UserError, match="its adapter has no layer in the image encoder"):
        loading.load_model(model, model.device, dataclasses.replace(config, train_vision=True))


@pytest.mark.slow
def test_the_commands_keep_the_processor_and_notice_a_changed_image(tmp_path, capsys):
    source, run = tiny_vision.save(tmp_path / "m", "idefics3"), tmp_path / "run"
    for i in range(2):
        picture(i).save(tmp_path / f"{i}.png")
    (data := tmp_path / "t.csv").write_text("prompt,image,completion\nq,0.png,a\nq,1.png,b\nr,,c\n")
    processor = tiny_vision.processor("idefics3")
    processor.image_processor.do_image_splitting = False
    inputs = {"model": source, "data": str(data), "tokenizer": processor, "out": run}
    rl_engine.train("sft", **inputs, **SMALL, chat=True, lora_rank=2)
    shutil.rmtree(run / "model")  # as after a crash
    assert main(["resume", str(run), "--steps", "3"]) == 0
    assert main(["export", str(run), str(tmp_path / "e")]) == 0
    for folder in (run / "model", tmp_path / "e"):
        stored = json.loads((folder / "processor_config.json").read_text())
        assert stored["image_processor"]["do_image_splitting"] is False
        assert not tokenizer_loading.load_processor(
            None, folder, {}
        ).image_processor.do_image_splitting
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    config = SFTConfig(chat=True, device="cpu")
    loss = evaluate(tmp_path / "e", data, config=config).metrics["loss"]
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, 1e-4)
    picture(7).save(tmp_path / "1.png")
    with pytest.raises(UserError, match="or one of its images, has changed"):
        SFTTrainer(source, data, config, out=run, resume=True)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_run_from_a_trained_model_shows_images_as_the_first_did(tmp_path, lora_rank):
    rows = [{"prompt": CHAT, "image": picture(0, (48, 16)), "completion": "a"}]
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}

    def run(model, name, **more):
        config = SFTConfig(steps=1, prompts_per_step=1, lr=0.0, device="cpu", **more)
        (metrics,) = SFTTrainer(model, rows, config, out=tmp_path / name).steps()
        recorded = json.loads((tmp_path / name / "config.json").read_text())["image_processor"]
        return pytest.approx(metrics["loss"], 1e-5), recorded["do_pan_and_scan"]

    # transformers' own processor overrides what a published checkpoint stores.
    source = tiny_vision.save(tmp_path / "m", "gemma3")
    stored = json.loads((file := tmp_path / "m/processor_config.json").read_text())
    file.write_text(json.dumps(stored | {"image_processor": stored["image_processor"] | crops}))
    model, ids = tiny_vision.model("gemma3"), tiny_vision.tokenizer("gemma3").encode("a")
    plain = -logprob(model, "gemma3", {"images": [rows[0]["image"]]}, [*ids, tiny.EOS]).mean()
    assert run(source, "fresh") == (float(plain), False)

    loss, cropped = run(source, "first", processor_kwargs=crops, lora_rank=lora_rank)
    assert cropped
    assert loss != float(plain)
    assert main(["export", str(tmp_path / "first"), str(tmp_path / "e")]) == 0
    other = {"pan_and_scan_max_num_crops": 4}
    assert run(tmp_path / "first/model", "next", processor_kwargs=other) == (loss.expected, True)
    assert evaluate(tmp_path / "e", rows, config=SFTConfig(device="cpu")).metrics["loss"] == loss


def test_images_that_would_not_be_shown_are_named(caplog):
    picture().save(file := io.BytesIO(), "JPEG")
    text, model = base64.b64encode(file.getvalue()).decode(), tiny_vision.model("idefics3")
    unshown = {"file_name": "a b.PNG", "picture": picture(), "views": '["a.jpg", "b.jpg"]'}
    unshown |= {"x": [{"bytes": file.getvalue()}], "y": text, "img": "https://example.org/1"}
    plain = {"prompt": "see a.png", "link": "https://example.org/1", "image_id": "7", "z": b"12"}

    def warned(model, **last):
        caplog.clear()
        data = load_prompts([plain] * 99 + [plain | last])
        image_runs.check(SFT(SFTConfig()), model, [data])
        return {column for column in data.columns if repr(column) in caplog.text}

    assert warned(model, **unshown) == unshown.keys()
    assert not warned(tiny.model(), **unshown, image=text)
    assert not warned(model, **unshown, image=picture())
    for cell in ({"image": text}, {"images": [text]}, {"image": {"bytes": text}}):
        with pytest.raises(UserError, match=r"row 99: the image .* is base64 text"):
            warned(model, **cell)


def test_an_adapter_whose_layers_in_the_encoder_are_frozen_says_so(caplog):
    model, config = tiny_vision.model("idefics3"), SFTConfig(lora_rank=2, train_vision=True)
    loading.load_model(tiny_vision.model("idefics3"), model.device, SFTConfig(lora_rank=2))
    loading.load_model(tiny_vision.model("idefics3"), model.device, SFTConfig())
    model = loading.load_model(model, model.device, config)
    assert not caplog.messages
    loading.load_model(model, model.device, SFTConfig())
    (message,) = caplog.messages
    assert "are frozen. --train-vision trains" in message
