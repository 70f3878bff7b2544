"""A chat scores the same as messages and as the text that its template makes of them."""

import re

import pytest

from rl_engine.llm.rewards import Classifier
from tests.llm.data.chat_template import real
from tests.llm.data.chat_template.real import EOS, assistant, user
from tests.llm.rewards.test_builtin import judge

CHAT = [user("q")]
THOUGHT = "Maybe 41? No.\n</think>\n\n42"


def formatted(tokens, chat=CHAT, **variables):
    key = "continue_final_message" if chat[-1]["role"] == "assistant" else "add_generation_prompt"
    return tokens.apply_chat_template(chat, tokenize=False, **{key: True}, **variables)


def scores(tokens, prompt, turn, rewards, **settings):
    said = [tokens.encode(turn + EOS, add_special_tokens=False)]
    rows = [{"prompt": prompt, "answer": 42}]
    found = real.scripted.collect(said, tokens=tokens, rows=rows, rewards=rewards, **settings)
    return list(found.records[0]["rewards"].values())


def stripped(completions):
    texts = [one if isinstance(one, str) else one[0]["content"] for one in completions]
    return [re.sub("(?s)<think>.*?</think>", "", text).strip() == "42" for text in texts]


@pytest.mark.parametrize("kind", real.KINDS)
@pytest.mark.parametrize(
    ("name", "turn", "right", "has_block"),
    [
        ("qwen3_5_think", THOUGHT, 1, 1),
        ("qwen3_5_think", "42", 0, 0),
        ("deepseek_r1_distill", THOUGHT, 1, 1),
        ("deepseek_r1_distill", "<think>" + THOUGHT, 1, 1),
        ("deepseek_r1_distill", "42", 1, 0),
        ("qwen3", "<think>" + THOUGHT, 1, 1),
    ],
)
def test_reasoning_is_removed_once_and_restored_whole(name, turn, right, has_block, kind):
    tokens = real.tokenizer(name, kind)
    rewards = ["exact_match", "regex(42)", stripped, "regex(41)", "regex(^<think>[^<]*</think>)"]
    for prompt in (CHAT, formatted(tokens)):
        assert scores(tokens, prompt, turn, rewards) == [right] * 3 + [0, has_block]


def test_trl_s_format_reward_finds_the_tag_that_the_prompt_wrote():
    rewards = ["trl.rewards:think_format_reward"]
    assert scores(real.tokenizer("qwen3_5_think"), CHAT, THOUGHT, rewards) == [1]


@pytest.mark.parametrize(("kind", "turn"), [("special", THOUGHT), ("added", "42")])
def test_a_run_with_tools_removes_reasoning_once(kind, turn):
    def look(word: str):
        return word

    tokens = real.tokenizer("deepseek_r1_distill", kind)
    assert scores(tokens, formatted(tokens), turn, ["exact_match"], tools=[look]) == [1]


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize(
    ("name", "chat", "variables", "turn", "answer"),
    [
        ("qwen3_5_think", CHAT, {}, THOUGHT, "42"),
        ("qwen3_5_think", CHAT, {"enable_thinking": False}, "42", "42"),
        ("deepseek_r1_distill", CHAT, {}, THOUGHT, "42"),
        ("qwen3", [*CHAT, assistant("a"), user("b")], {}, "<think>" + THOUGHT, "42"),
        ("llama3", [*CHAT, assistant("It is")], {}, " 42", "It is 42"),
        ("mistral_7b_v0_3", CHAT, {}, " 42", "42"),
        ("laguna_v3", CHAT, {}, "42", "42"),
        ("gemma4", CHAT, {}, "42", "42"),
    ],
)
def test_a_reward_model_reads_the_whole_turn(name, chat, variables, turn, answer, kind):
    tokens, read = real.tokenizer(name, kind), []
    model = judge(labels=["score"], vocab_size=len(tokens), max_position_embeddings=512)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: read.append(ids[0][0]))
    for prompt in (chat, formatted(tokens, chat, **variables)):
        rewards = [Classifier(model, tokenizer=tokens)]
        scores(tokens, prompt, turn, rewards, chat_template_kwargs=variables)
    asked = chat[:-1] if chat[-1]["role"] == "assistant" else chat
    expected = tokens.apply_chat_template([*asked, assistant(answer)])["input_ids"]
    assert {tuple(ids.tolist()) for ids in read} == {tuple(expected)}
