"""Every method for language models on a GPU: training, resuming across devices, eval and export."""

import json
import math

import pytest
import torch
import transformers

from rl_engine import cli, llm
from rl_engine.recipes import registry
from tests.gpu import cases
from tests.gpu.checks import stepping_on
from tests.llm import methods, tiny
from tests.llm.turns import scripted

ROWS = {"prompts": tiny.PROMPTS, "preferences": methods.PAIRS, "completions": methods.COMPLETIONS}
SAMPLING = {"group_size": 2, "max_new_tokens": 4, "temperature": 0.7}


def peek() -> str:
    """Look into the box."""
    return "x"


def save_tool_user(folder, family):
    """A model that often says a whole call of `peek`, as one token, and then ends its turn."""
    tokenizer, call = scripted.tokenizer("thinking"), scripted.call("peek")
    tokenizer.add_tokens([call])
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    model = tiny.model(family, eos_token_id=tokenizer.eos_token_id, **sizes)
    with torch.no_grad():
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([call, scripted.END])] = 0
        model.lm_head.bias[tokenizer.convert_tokens_to_ids([call, scripted.END])] = 20
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_reward_model(folder):
    config = tiny.model(num_labels=1, num_hidden_layers=1).config
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


class Run:
    """A case's run, which grows by a step at a time. All that it reads is in files."""

    def __init__(self, case, root):
        self.folder, self.model = root / "run", root / "model"
        self._objective = registry.find(case.method).cls
        self._data, self._steps = root / "rows.jsonl", 0
        self._data.write_text("\n".join(map(json.dumps, ROWS[self._objective.data])))
        self._settings = {"lr": 3e-3, "prompts_per_step": 2, "eval_prompts": 1, **case.settings}
        self._arguments = {}
        if self._objective.data == "prompts":
            self._settings = SAMPLING | self._settings
            self._arguments["rewards"] = [f"{tiny.__file__}:spread"]
        if case.label == "reward-model":
            self._arguments["rewards"].append(save_reward_model(root / "judge"))
        if case.label == "tools":
            save_tool_user(self.model, case.env)
            self._arguments["tools"] = [f"{__file__}:peek"]
        else:
            depth = {"num_hidden_layers": 1} if case.env == "llama" else {}
            # Small tensors keep their moments in fp32.
            width = {"intermediate_size": 256} if case.label == "8-bit-adam" else {}
            tiny.save(self.model, case.env, **depth, **width)
        if case.label == "bf16-base":
            load = transformers.AutoModelForCausalLM.from_pretrained
            load(self.model).bfloat16().save_pretrained(self.model)

    def go_on(self, device, steps=1):
        first, self._steps = self._steps + 1, self._steps + steps
        config = self._objective.Config(steps=self._steps, device=device, **self._settings)
        given = {"config": config, "out": self.folder, "resume": True, **self._arguments}
        with stepping_on(device):
            trainer = llm.Trainer(self._objective, self.model, self._data, **given)
            lines = list(trainer.steps())
        assert {x.device.type for x in trainer.model.parameters()} == {device}
        assert [line["step"] for line in lines] == list(range(first, self._steps + 1))
        for line in lines:
            assert math.isfinite(line["grad_norm"])
            # A sampler with stale weights or a stale cache would be far off.
            assert (line.get("logprob_gap") or 0) < (1e-3 if config.precision == "fp32" else 0.05)
        return trainer.model, lines


@pytest.mark.parametrize("case", cases.LANGUAGE_MODEL_OPTIONS, ids=str)
def test_an_option(case, gpu, tmp_path):
    with gpu():
        _, lines = Run(case, tmp_path).go_on("cuda", steps=2)
    assert any(line["grad_norm"] > 0 for line in lines)
    assert case.label != "tools" or any(line["tool_calls"] > 0 for line in lines)


@pytest.mark.parametrize("case", cases.LANGUAGE_MODELS, ids=str)
def test_a_method(case, gpu, tmp_path, capsys, caplog):
    run, has_bf16 = Run(case, tmp_path), case.label != "card-without-bf16"
    with gpu(bf16=has_bf16):
        _, lines = run.go_on("cuda", steps=2)
        assert ("loss_scale" in lines[-1]) == (torch.cuda.get_device_capability() < (8, 0))
    assert any(line["grad_norm"] > 0 for line in lines)
    run.go_on("cpu")
    with gpu(bf16=has_bf16):
        model, _ = run.go_on("cuda")
        capsys.readouterr()
        assert not cli.main(["eval", str(run.folder), "--device", "cuda", "--json"])
        scores = json.loads(capsys.readouterr().out)
        assert not cli.main(["export", str(run.folder), str(tmp_path / "exported")])
        model.cpu()
    assert math.isfinite(scores["reward" if "reward" in scores else "loss"])
    exported = type(getattr(model, "get_base_model", lambda: model)())
    exported = exported.from_pretrained(tmp_path / "exported")
    ids = torch.arange(3, 11)[None]
    with torch.no_grad():
        torch.testing.assert_close(exported(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)
    assert "cannot use a CUDA graph" not in caplog.text


def test_a_run_resumes_on_the_gpu_as_if_it_had_never_stopped(gpu, tmp_path_factory):
    case = cases.case("grpo", "plain", "llama", precision="fp32", updates_per_rollout=2)
    whole, parts = (Run(case, tmp_path_factory.mktemp("grpo")) for _ in range(2))
    with gpu():
        _, expected = whole.go_on("cuda", steps=3)
        parts.go_on("cuda")
        _, resumed = parts.go_on("cuda", steps=2)
    for name in ("reward", "grad_norm"):
        assert resumed[-1][name] == pytest.approx(expected[-1][name], rel=1e-3)
