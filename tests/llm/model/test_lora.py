import copy
import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rl_engine import cli, llm
from rl_engine.errors import UserError
from rl_engine.llm.model import export, loading
from rl_engine.runs import read_checkpoint
from tests.llm import naive, tiny

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
IDS = torch.tensor([[4, 9, 30, 7, 12]])
ON_THE_HEAD = {"lora_rank": 2, "lora_alpha": 5.0, "lora_targets": ("v_proj", "lm_head")}


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def with_trained_adapter(model, name="default", **settings):
    """Neither of its matrices is 0, so it shows in every result."""
    options = {"target_modules": "all-linear", "init_lora_weights": False, **settings}
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=2, **options), name)


@pytest.fixture
def base(tmp_path):
    return tiny.save(tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    """A folder as peft writes it, with no tokenizer."""
    model = with_trained_adapter(AutoModelForCausalLM.from_pretrained(base))
    model.save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"lora_rank": 2}),
        ("llama", {"lora_rank": 2, "precision": "bf16", "gradient_checkpointing": True}),
        ("qwen2", ON_THE_HEAD),
        ("gpt2", {"lora_rank": 2}),
    ],
)
def test_only_the_adapter_is_trained_and_stored(family, settings, tmp_path):
    base, run = tiny.save(tmp_path / "base", family), tmp_path / "run"
    trainer = tiny.trainer(run, base, steps=3, kl_coef=0.1, weight_decay=0.1, **settings)
    trainer.train()

    assert all(p.any() for name, p in trainer.model.named_parameters() if "lora_B" in name)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run / "model")
    torch.testing.assert_close(logits(loaded), logits(trainer.model), rtol=0, atol=0)
    state = read_checkpoint(run)[1]
    stored = [*state["model"], *state["objective"]["reference"]]
    assert [name for name in stored if "lora_" not in name] == ["base_checksum"]
    left = trainer.model.unload().state_dict()
    torch.testing.assert_close(left, tiny.model(family).state_dict(), rtol=0, atol=0)


def test_the_settings_shape_the_adapter():
    def adapted(**settings):
        model = loading.load_model(tiny.model(), CPU, llm.SFTConfig(**settings))
        layers = [(n, m) for n, m in model.named_modules() if hasattr(m, "lora_A")]
        return {(n.split(".")[-1], m.r["default"], m.scaling["default"]) for n, m in layers}

    assert adapted(**ON_THE_HEAD) == {("v_proj", 2, 2.5), ("lm_head", 2, 2.5)}
    every = ("q", "k", "v", "o", "gate", "up", "down")
    assert adapted(lora_rank=3) == {(f"{name}_proj", 3, 1.0) for name in every}


SEVEN = tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))
NEMOTRON = {
    "layers_block_type": ["mamba", "moe", "attention"],
    "num_hidden_layers": 3,
    "n_routed_experts": 4,
    "moe_intermediate_size": 16,
    "moe_shared_expert_intermediate_size": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 4,
    "n_groups": 1,
    "chunk_size": 4,
}
EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}
MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("family", "sizes", "targets", "expected"),
    [
        ("qwen3_moe", {}, SEVEN, {*SEVEN[:4], *EXPERTS}),
        ("qwen2_moe", {}, (), {*SEVEN, *EXPERTS}),
        # From 20 layers up, peft shortens their names to one that also means the experts.
        ("qwen2_moe", {"num_hidden_layers": 20}, ("shared_expert.down_proj",), {"down_proj"}),
        ("mixtral", MIXTURE, ("w1", "w2", "w3"), EXPERTS),
        ("gpt_oss", MIXTURE, (), {*SEVEN[:4], *EXPERTS}),  # with biases between their weights
        ("llama4", {}, (), {*SEVEN, *EXPERTS}),
        ("llama4", {}, ("router",), {"router.weight"}),
        (
            "nemotron_h",
            NEMOTRON,
            (),
            {*SEVEN, "in_proj", "experts.up_proj", "experts.down_proj"} - {"gate_proj"},
        ),
    ],
)
def test_experts_are_adapted_and_routers_only_by_name(
    family, sizes, targets, expected, tmp_path, capsys
):
    base = tiny.save(tmp_path / "base", family, **sizes)
    config = llm.SFTConfig(lora_rank=2, lora_targets=targets)
    capsys.readouterr()
    model = loading.load_model(base, CPU, config)
    (line,) = (x for x in capsys.readouterr().err.splitlines() if "LoRA" in x)
    assert {part.split()[0] for part in line.partition(" on ")[2].split(", ")} == expected

    before = {name: x.clone() for name, x in loading.load_model(base, CPU).state_dict().items()}
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    trained = logits(model)
    loading.save_model(model, tiny.tokenizer(), tmp_path / "adapter")
    (out := tmp_path / "merged").mkdir()
    export.write(loading.load_model(tmp_path / "adapter", CPU, config), tiny.tokenizer(), out)
    merged = loading.load_model(out, CPU)
    torch.testing.assert_close(logits(merged), trained, rtol=0, atol=1e-4)
    changed = [name for name, x in merged.state_dict().items() if not x.equal(before[name])]
    ends = {".".join(name.split(".")[-2:]) for name in changed}
    assert {end if end in expected else end.removesuffix(".weight") for end in ends} == expected


def test_a_checkpoint_whose_routers_are_adapted_still_loads():
    """peft's choice of layers was the default in format 1."""
    old = peft.get_peft_model(
        tiny.model("qwen3_moe"),
        peft.LoraConfig(r=2, lora_alpha=2, target_modules="all-linear", init_lora_weights=False),
    )
    expected, state = logits(old), loading.trained_state(old)
    assert any(".gate.lora_A" in name for name in state)
    model = loading.load_model(tiny.model("qwen3_moe"), CPU, llm.SFTConfig(lora_rank=2), state)
    loading.load_weights(model, state)
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=0)


def test_resuming_is_exact_and_notices_another_base(base, tmp_path):
    options = {"kl_coef": 0.1, "ref_sync_every": 3, **ON_THE_HEAD}
    whole = tiny.trainer(tmp_path / "whole", base, steps=4, **options)
    whole.train()
    tiny.trainer(tmp_path / "run", base, steps=2, **options).train()

    other = tiny.model()
    with torch.no_grad():
        weight = other.model.layers[1].mlp.up_proj.weight
        weight[5, 7] = weight[5, 7].nextafter(torch.tensor(1.0))
    with pytest.raises(UserError, match="another base"):
        tiny.trainer(tmp_path / "run", other, steps=4, resume=True, **options)

    resumed = tiny.trainer(tmp_path / "run", base, steps=4, resume=True, **options)
    resumed.train()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("given", ["folder", "frozen PeftModel", "from transformers"])
def test_going_on_from_an_adapter_keeps_it_in_the_reference(given, base, adapter, tmp_path):
    start = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)
    model = adapter if given == "folder" else copy.deepcopy(start)
    if given == "from transformers":
        model = AutoModelForCausalLM.from_pretrained(adapter)
    trainer = tiny.trainer(tmp_path / "run", model, kl_coef=0.1, kl="k1", lr=0.03)
    steps = trainer.steps()
    assert next(steps)["kl"] == pytest.approx(0, abs=1e-6)
    second = next(steps)
    trainer.close()

    gaps = []
    for row in naive.read_lines(tmp_path / "run" / "samples.jsonl"):
        if row["step"] == 2:
            reference = naive.logprobs(start, row["prompt_ids"], row["completion_ids"], 0.7)[0]
            gaps += (torch.tensor(row["logprobs"]) - reference).tolist()
    assert abs(second["kl"]) > 1e-3
    assert second["kl"] == pytest.approx(sum(gaps) / len(gaps), abs=1e-5)
    loaded = loading.load_model(str(tmp_path / "run" / "model"), CPU)
    assert loaded.active_peft_config.base_model_name_or_path == base
    torch.testing.assert_close(logits(loaded), logits(trainer.model))


def test_a_named_adapter_on_a_relative_base_loads_from_anywhere(base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = with_trained_adapter(AutoModelForCausalLM.from_pretrained("base"), "mine")
    model.add_adapter("idle", peft.LoraConfig(r=1, target_modules=["q_proj"]))
    tiny.trainer(tmp_path / "run", model).train()

    monkeypatch.chdir(tmp_path / "run")
    loaded = loading.load_model("model", CPU)
    loading.load_weights(loaded, read_checkpoint(".")[1]["model"])
    torch.testing.assert_close(logits(loaded), logits(model))


@pytest.mark.parametrize(
    ("family", "settings", "tied"),
    [
        ("qwen2", {}, True),
        ("qwen2", {"target_modules": ["lm_head"]}, False),
        ("qwen2", {"target_modules": ["embed_tokens"]}, False),
        ("gemma2", {"target_modules": ["embed_tokens", "lm_head"]}, False),
        ("qwen2", {"target_modules": ["q_proj"], "use_dora": True}, True),
        ("gpt2", {"fan_in_fan_out": True}, True),
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_merging_keeps_the_logits_of_a_model_with_tied_embeddings(family, settings, tied, tmp_path):
    model = with_trained_adapter(tiny.model(family), **settings)
    expected = logits(model)
    assert (expected - logits(tiny.model(family))).abs().max() > 0.01
    export.write(model, tiny.tokenizer(), tmp_path)

    eager = {"attn_implementation": model.config._attn_implementation}
    merged = AutoModelForCausalLM.from_pretrained(tmp_path, **eager)
    torch.testing.assert_close(logits(merged), expected, rtol=0, atol=1e-4)
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == tied
    assert not list(tmp_path.glob("adapter*"))


def rewrite(folder, **changes):
    file = Path(folder, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "settings", "cause"),
    [
        (None, {"lora_rank": 4}, "--lora-rank is 4, but the model already has an adapter with 3"),
        (None, {"lora_rank": 3, "lora_targets": "q_proj"}, "already has an adapter"),
        (lambda a, b: shutil.rmtree(b), {}, "needs its base, but there is no model folder"),
        (lambda a, b: rewrite(a, base_model_name_or_path=None), {}, "does not name its base"),
        (lambda a, b: Path(a, "adapter_config.json").write_text("{"), {}, "adapter_config.json"),
        (lambda a, b: Path(a, "adapter_model.safetensors").unlink(), {}, "no pickle"),
        (lambda a, b: tiny.save(b, intermediate_size=40), {}, "size mismatch"),
        (lambda a, b: tiny.save(b, num_hidden_layers=1), {}, "unexpected adapter keys"),
    ],
)
def test_an_adapter_that_cannot_be_used(damage, settings, cause, adapter, base, tmp_path):
    if damage:
        damage(adapter, base)
    with pytest.raises(UserError, match=cause):
        tiny.trainer(tmp_path / "run", adapter, **settings)


@pytest.mark.parametrize(
    ("target", "cause"),
    [("v_prj", "did you mean 'v_proj'"), ("mlp", "no linear"), ("norm", "It has down_proj, ")],
)
def test_each_target_must_name_a_layer(target, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        tiny.trainer(tmp_path / "run", lora_rank=2, lora_targets=("q_proj", target))


def test_a_merged_adapter_and_the_wrong_kind_of_checkpoint_are_refused():
    model = with_trained_adapter(tiny.model())
    with pytest.raises(UserError, match="of a LoRA adapter, but what is trained here is a whole"):
        loading.load_weights(tiny.model(), loading.trained_state(model))
    model.merge_adapter()
    with pytest.raises(UserError, match="unmerge_adapter"):
        loading.load_model(model, CPU)


def test_weights_trained_outside_the_adapter_are_saved_with_it(base, tmp_path):
    model = with_trained_adapter(AutoModelForCausalLM.from_pretrained(base))
    layer = model.get_base_model().model.layers[0]
    for module in (layer.input_layernorm, layer.self_attn.q_proj.base_layer):
        module.requires_grad_()
    run, merged = tmp_path / "run", tmp_path / "merged"
    config = llm.SFTConfig(steps=1, lr=0.1)
    llm.SFTTrainer(model, [{"text": "one two"}], config, out=run).train()

    assert not layer.input_layernorm.weight.eq(1).all()
    assert cli.main(["export", str(run), str(merged)]) == 0
    for loaded in (
        peft.AutoPeftModelForCausalLM.from_pretrained(run / "model"),
        AutoModelForCausalLM.from_pretrained(run / "model"),
        loading.load_model(run / "model", CPU),
        AutoModelForCausalLM.from_pretrained(merged),
    ):
        torch.testing.assert_close(logits(loaded), logits(model), rtol=0, atol=1e-4)
