"""The README's own training step gives the log-probs and gradients of the model's own logits."""

import re
from pathlib import Path

import peft
import pytest
import torch

from rl_engine import llm
from rl_engine.errors import UserError
from tests.llm import naive, tiny

README = (Path(__file__).parents[3] / "README.md").read_text()
(SNIPPET,) = re.findall(r"^```python\n(.*?)^```", README, re.S | re.M)
IDS = torch.randint(3, tiny.VOCAB_SIZE, (4, 7), generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([[3 <= t < end for t in range(7)] for end in (7, 5, 6, 4)])


def run_snippet(model):
    rewards = torch.tensor([[1.0, 0.0], [0.2, 0.9]])
    names = {"model": model, "input_ids": IDS, "completion_mask": MASK, "rewards": rewards}
    exec(SNIPPET, names)
    return names["stats"]["logprobs"][MASK[:, 1:]], names["advantages"]


def own_logprobs(model):
    logits = model(input_ids=IDS).logits[:, :-1].float()
    return logits.log_softmax(-1).gather(2, IDS[:, 1:, None])[..., 0]


@pytest.mark.parametrize(
    "family", ["granite", "gemma2", "cohere", "phi", "gpt2", "opt", "gemma4", "llama4", "lora"]
)
def test_the_snippet_is_right_for_any_head(family):
    model = tiny.model("granite" if family == "lora" else family).eval()
    if family == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    if family == "lora":
        settings = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, settings)
    logprobs, advantages = run_snippet(model)
    actual = naive.gradients(model)

    expected = own_logprobs(model)
    torch.testing.assert_close(logprobs, expected[MASK[:, 1:]], rtol=0, atol=2e-5)
    (-advantages[:, None] * expected)[MASK[:, 1:]].mean().backward()
    naive.assert_same_gradients(actual, naive.gradients(model))


@pytest.mark.parametrize("family", ["cohere", "gemma2"])
def test_the_snippet_takes_a_model_in_bf16(family):
    model = tiny.model(family).bfloat16()
    logprobs, _ = run_snippet(model)
    torch.testing.assert_close(logprobs, own_logprobs(model)[MASK[:, 1:]], rtol=0, atol=0.02)


def test_measuring_is_not_misled_by_dropout_and_leaves_it_on():
    model = tiny.model("gpt2", resid_pdrop=0.5).train()
    assert llm.ModelHead(model).options == {"bias": None, "scale": 1.0, "softcap": None}
    assert all(module.training for module in model.modules())


def test_a_head_with_an_adapter_is_refused():
    model = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(UserError, match=r"Pass its logits to ops\.logprob_entropy"):
        llm.ModelHead(model)
