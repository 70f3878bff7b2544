"""What is trained, what ends a turn and what rewards get, case by case."""

import string

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast
from trl.chat_template_utils import add_response_schema, parse_response

from rl_engine.errors import UserError
from rl_engine.llm import DPOConfig, GRPOConfig, SFTConfig, SFTTrainer, evaluate
from rl_engine.llm.data.chat_template.template import ChatTemplate
from tests.llm import tiny
from tests.llm.data.chat_template import real
from tests.llm.data.chat_template.real import BOS, EOS, assistant, calling, user

SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [user("Name a fruit."), assistant("Pear")]
SIMPLE = "{% for m in messages %}<|ROLE|>{{ m.content }}<|end|>{% endfor %}".replace(
    "ROLE", "{{ m.role }}"
)
ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
GPT_OSS = "<|channel|>analysis<|message|>Maybe 41? No.<|end|><|start|>assistant<|channel|>final"
GEMMA = "<|channel>thought\nMaybe 41? No."


def look(word: str):
    return word


def named(*names):
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    return assistant("", tool_calls=calls)


def texts(tokens, row, *args, **settings):
    runs = real.trained(tokens, row, *args, **settings)
    return [(tokens.decode(before), text) for before, text in runs]


def test_a_pair_follows_the_whole_prompt_when_the_template_moves_the_system_text():
    row = {"prompt": [SYSTEM, CHAT[0]], "chosen": "Pear", "rejected": "Oak"}
    prompt = f"{BOS}[INST] Be brief.\n\nName a fruit.[/INST]"
    tokens = real.tokenizer("mistral_7b_v0_3")
    assert texts(tokens, row, DPOConfig) == [(prompt, f" Pear{EOS}"), (prompt, f" Oak{EOS}")]
    begun = real.sampled(tokens, [EOS], [SYSTEM, CHAT[0], assistant("A")])
    assert begun["prompt"] == prompt + " A"


def test_a_token_that_would_span_the_end_of_the_prompt_is_split_and_gains_no_space():
    letters = ["\u2581", "\n\n", *sorted(set(string.printable))]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(letters)}, [("\n", "\n")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    source = real.SOURCES["qwen3_5_think"]
    tokens = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=source
    )
    prompt = tokens.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    ids, begin = ChatTemplate(tokens).answer(CHAT, {})
    assert ids[:begin] == prompt
    assert tokens.decode(ids) == tokens.apply_chat_template(CHAT, tokenize=False)


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_marked_message_is_context_only(mark):
    chat = [user("a"), assistant("b", **mark), user("c"), assistant("d", weight=1)]
    tokens = real.tokenizer(SIMPLE + ASK)
    before = "<|user|>a<|end|><|assistant|>b<|end|><|user|>c<|end|><|assistant|>"
    assert texts(tokens, {"messages": chat}) == [(before, "d<|end|>")]
    with pytest.raises(UserError, match="no assistant's message to train on"):
        texts(tokens, {"messages": chat[:2]})


def test_reasoning_is_trained_once_it_is_turned_on():
    row = {"messages": [CHAT[0], assistant("Pear", reasoning_content="Hmm")]}
    for name in ("qwen3_5_nothink", "gemma4_v10", "laguna", "laguna_v2", "minicpmv4_7"):
        variables = {"enable_thinking": True}
        ((_, text),) = texts(real.tokenizer(name), row, chat_template_kwargs=variables)
        assert text.index("Hmm") < text.index("Pear")


@pytest.mark.parametrize(
    ("template", "chat", "cause"),
    [
        (SIMPLE.replace("messages", "messages[:1]") + ASK, CHAT, "leaves out the assistant's"),
        (SIMPLE + ASK.replace("assistant", "bot"), CHAT, "'<|bot|>' for sampling"),
        (
            SIMPLE.replace("messages", "messages if m.role != 'system'") + ASK,
            [SYSTEM, *CHAT],
            "leaves out message 1, whose role is 'system'",
        ),
        ("gptoss", [CHAT[0], calling({"word": "a"}, {"word": "b"})], "all but the first"),
        ("gptoss", [CHAT[0], named("f", "a")], "all but the first"),
        ("gemma3", [CHAT[0], named("f")], "leaves out tool_calls"),
        ("qwen3", [CHAT[0], calling('{"word": ')], "arguments must be an object"),
        ("qwen3", [CHAT[0], assistant("Pear", weight=0.5)], "must be 0 or 1"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_cannot_be_trained_rightly_is_refused(template, chat, cause):
    with pytest.raises(UserError) as refusal:
        texts(real.tokenizer(template), {"messages": chat})
    assert cause in str(refusal.value)
    assert str(refusal.value).startswith("data row 0")


def test_calls_in_an_unknown_form_are_refused_only_in_a_run_with_tools():
    calls = "{% for c in m.tool_calls or [] %}do {{ c.function | tojson }}{% endfor %}<|end|>"
    tokens = real.tokenizer(SIMPLE.replace("<|end|>", calls) + ASK)
    assert real.sampled(tokens, ["a<|end|>"], CHAT[:1])["seen"]["text"] == "a"
    with pytest.raises(UserError, match="tool calls in a form that cannot be read: 'do "):
        real.sampled(tokens, ["a<|end|>"], CHAT[:1], [look])


@pytest.mark.parametrize("kind", real.KINDS)
@pytest.mark.parametrize(
    ("name", "turn", "content"),
    [
        ("gptoss", GPT_OSS + "<|message|>42<|return|>", "42"),
        ("gptoss", GPT_OSS, ""),
        ("gptoss", GPT_OSS.partition("<|end|>")[0], ""),
        ("gemma4", GEMMA + "\n<channel|>42<turn|>", "42"),
        ("gemma4", GEMMA, ""),
        ("qwen3", "<think>\nMaybe 41? No.", ""),
        ("qwen3_5_think", "Maybe 41? No.<|im_end|>", ""),
        ("deepseek_r1_distill", "Maybe 41? No.", ""),
        ("deepseek_r1_distill", f"Maybe 41? No.\n</think>\n\n42{EOS}", "42"),
    ],
)
def test_rewards_get_the_answer_apart_from_the_reasoning(name, turn, content, kind):
    tokens = real.tokenizer(name, kind)
    cut = not turn.endswith(("|>", "\uff5c>"))
    limit = len(tokens.encode(turn)) + (not cut)
    said = [turn + "more" * cut]
    question = [user("Think inside <think>, then answer.")]
    record = real.sampled(tokens, said, question, max_new_tokens=limit)
    (message,) = record["seen"]["completion"]
    assert (message["content"], message["reasoning_content"]) == (content, "Maybe 41? No.")
    assert record["seen"]["text"] == content
    assert record["messages"] == [message]
    assert turn.startswith(record["completion"])
    assert "Maybe 41? No." in record["completion"]

    as_text = real.sampled(tokens, said, record["prompt"], max_new_tokens=limit)["seen"]["text"]
    keeps_tags = kind != "special" and "think>" in turn
    assert as_text == (turn.removesuffix(EOS) if keeps_tags else content)


def test_a_stop_string_inside_the_reasoning_leaves_no_answer():
    tokens = real.tokenizer("deepseek_r1_distill")
    record = real.sampled(tokens, ["Maybe 41? No."], CHAT[:1], stop_strings=("41",))
    assert record["seen"]["completion"] == [assistant("", reasoning_content="Maybe 41")]


@pytest.mark.parametrize("prompt", [CHAT[:1], "Name a fruit."])
def test_an_environment_gets_the_answer_alone(prompt):
    actions = []

    class Game:
        def reset(self): ...

        def step(self, action):
            actions.append(action)
            return "Again.", 0, False

    tokens = add_response_schema(real.tokenizer("gemma4"))
    turns = [GEMMA + "<channel|>42<turn|>"]
    real.sampled(tokens, turns, prompt, environment=Game, max_turns=2)
    assert actions == ["42"] * 4


def test_tags_that_the_template_does_not_know_stay_in_the_answer():
    turn = "<think>Hmm</think><answer>42</answer>"
    record = real.sampled(real.tokenizer("qwen2_5"), [turn + "<|im_end|>"], CHAT[:1])
    assert record["seen"]["completion"] == [assistant(turn)]


def test_reasoning_in_markers_of_a_template_s_own_is_found():
    thought = "{% if m.thinking %}<|ponder|>{{ m.thinking }}<|speak|>{% endif %}{{ m.content }}"
    tokens = real.tokenizer(SIMPLE.replace("{{ m.content }}", thought) + ASK)
    record = real.sampled(tokens, ["<|ponder|>Hmm<|speak|>42<|end|>"], CHAT[:1])
    assert record["seen"]["completion"] == [assistant("42", reasoning_content="Hmm")]


@pytest.mark.parametrize(
    ("name", "turn"),
    [("gptoss", GPT_OSS + "<|message|>42<|return|>"), ("gemma4", GEMMA + "<channel|>42<turn|>")],
)
def test_the_message_is_trl_s_with_or_without_a_response_template(name, turn):
    plain, own = real.tokenizer(name), add_response_schema(real.tokenizer(name))
    for tokens in (plain, own):
        record = real.sampled(tokens, [turn], CHAT[:1])
        expected = parse_response(own, record["completion_ids"], record["prompt_ids"])
        assert record["messages"][0] == expected | {"reasoning_content": "Maybe 41? No."}


def test_a_response_template_for_another_chat_template_is_not_used():
    tokens = add_response_schema(real.tokenizer("qwen3"))
    tokens.chat_template = SIMPLE + ASK
    assert real.sampled(tokens, ["42<|end|>"], CHAT[:1])["seen"]["text"] == "42"


def test_a_response_template_that_garbles_arguments_is_not_used():
    tokens = add_response_schema(real.tokenizer("lfm2_2_5_v4"))
    call = "<|tool_call_start|>[look(word='it\\'s')]<|tool_call_end|><|im_end|>"
    record = real.sampled(tokens, [call, "<|im_end|>"], CHAT[:1], [look])
    assert record["messages"][1]["content"] == "it's"


@pytest.mark.parametrize("prepare", [lambda tokens: tokens, add_response_schema])
def test_gemma_s_call_with_a_null_is_read_back(prepare):
    tokens = prepare(real.tokenizer("gemma4"))
    arguments = {"unit": None, "word": "a:None,b", "None": [None, {"c": None}]}
    ((before, turn),) = texts(tokens, {"messages": [CHAT[0], calling(arguments)]})
    assert "unit:None" in turn
    template = ChatTemplate(tokens, tools=[{"function": {"name": "look"}}])
    assert template.read(turn, before).calls == (("look", arguments),)


@pytest.mark.parametrize("name", ["llama3", "qwen2_5", "mistral_7b_v0_3"])
def test_formatted_text_gives_the_tokens_of_its_messages(name, caplog):
    tokens = real.tokenizer(name)
    tokens.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A {EOS}",
        special_tokens=[(BOS, tokens.bos_token_id), (EOS, tokens.eos_token_id)],
    )
    prompt = tokens.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    expected = real.trained(tokens, {"messages": CHAT})
    ((ids, answer),) = expected
    for text in (prompt, prompt.removeprefix(BOS)):
        assert real.sampled(tokens, [EOS], text)["prompt_ids"] == ids
        assert real.trained(tokens, {"prompt": text, "completion": answer}) == expected
    assert not caplog.messages
    with pytest.raises(UserError, match=r"already formatted this text.*--chat"):
        real.trained(tokens, {"prompt": prompt, "completion": "Pear"}, chat=True)


@pytest.mark.parametrize(("template", "lines"), [("qwen2_5", 1), ("", 0)])
def test_plain_text_for_a_model_with_a_template_names_the_flag_once(template, lines, caplog):
    rows = [{"prompt": "Name a fruit."}, {"prompt": "Another."}]
    real.scripted.collect(["x"], tokens=real.tokenizer(template), rows=rows, rewards=["length"])
    assert ["--chat" in line for line in caplog.messages] == [True] * lines


@pytest.mark.parametrize("lora_rank", [None, 8])
def test_a_base_model_stops_at_the_end_of_its_turn_after_sft(tmp_path, lora_rank):
    tokens = real.tokenizer("smollm2")
    base = tiny.model(vocab_size=len(tokens), eos_token_id=tokens.eos_token_id)
    base.save_pretrained(tmp_path / "base")
    tokens.save_pretrained(tmp_path / "base")
    chat = [SYSTEM, user("Hi")]
    config = SFTConfig(steps=40, prompts_per_step=1, lr=2e-2, lora_rank=lora_rank, device="cpu")
    rows = [{"messages": [*chat, assistant("ok")]}]
    SFTTrainer(str(tmp_path / "base"), rows, config, out=tmp_path / "run").train()

    saved, expected = tmp_path / "run/model", tokens.encode("ok<|im_end|>")
    greedy = GRPOConfig(eval_temperature=0, max_new_tokens=9, device="cpu")
    (sample,) = evaluate(str(saved), [{"prompt": chat}], ["length"], greedy).samples
    assert (sample["completion_ids"], sample["finish_reason"]) == (expected, "stop")
    prompt = torch.tensor([sample["prompt_ids"]])
    own = {"generation_config": GenerationConfig.from_pretrained(saved)} if lora_rank else {}
    generated = AutoModelForCausalLM.from_pretrained(saved).generate(
        prompt, max_new_tokens=9, **own
    )
    assert generated[0, prompt.shape[1] :].tolist() == expected
