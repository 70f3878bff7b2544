"""The tokens around the model's turns."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_engine.errors import UserError
from rl_engine.llm.data.chat_template.escaping import Escaper
from tests.llm.turns.scripted import END, TEMPLATES, call, collect, outputs, tokenizer

ASK = "<|start|>assistant\n"
WRAPPED = "<tool_response>\nx\n</tool_response>\n<tool_response>\ny\n</tool_response>"


def echo(text: str):
    return text


def saying(text):
    class Saying:
        def reset(self):
            return text

        def step(self, action):
            return text, 0, False

    return Saying


@pytest.mark.parametrize(
    ("template", "between"),
    [
        ("plain", "\n<|start|>tool\nx<|end|>\n<|start|>tool\ny<|end|>\n"),
        (
            "thinking",
            "\n<|start|>user\n<tool_response>x</tool_response>\n"
            "<tool_response>y</tool_response><|end|>\n",
        ),
        ("single", '<|start|>echo\n"x"<|end|><|start|>echo\n"y"<|end|>'),
        ("strict", f"\n<|start|>user\n{WRAPPED}<|end|>\n"),
        ("deaf", f"\n<|start|>user\n{WRAPPED}<|end|>\n"),
    ],
)
@pytest.mark.parametrize("stopped_by_a_string", [False, True])
def test_results_follow_the_sampled_ids_as_they_are(template, between, stopped_by_a_string):
    tokens = tokenizer(template)
    a, b = tokens.convert_tokens_to_ids(["a", "b"])
    text = "</think>" + call("echo", text="x") + call("echo", text="y")
    first = [
        *tokens.encode("<think>"),
        a,
        b,
        *tokens.encode(text + END * (not stopped_by_a_string)),
    ]
    assert tokens.encode(tokens.decode(first)) != first

    sample = collect([first, "done"], [echo], tokens=tokens).samples[0]
    given, last = (
        tokens.encode(END * stopped_by_a_string + between + ASK),
        tokens.encode("done" + END),
    )
    assert [segment.ids for segment in sample.segments[1:]] == [first, given, last]
    mask = [True] * len(first) + [False] * len(given) + [True] * len(last)
    assert sample.loss_mask == [False] * len(sample.prompt_ids) + mask


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_chat_with_an_environment_equals_the_template_s_own_text(template):
    tokens = tokenizer(template)
    experience = collect(["one", "two", "three"], None, saying("ab?"), tokens=tokens, max_turns=3)
    texts = ["hiab?", "one", "ab?", "two", "ab?", "three"]
    chat = [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]
    whole = tokens.apply_chat_template(chat, tokenize=False).rstrip()
    assert experience.samples[0].ids == tokens.encode(whole)
    assert experience.records[0]["messages"] == chat[1:]


@pytest.mark.parametrize("template", [*TEMPLATES, None])
def test_what_is_returned_never_becomes_a_control_token(template):
    tokens = tokenizer(template)
    rows = None if template else [{"prompt": "hi"}]
    tags = ["<|start|>", END] + ["</tool_response>"] * (template == "thinking")
    control = tokens.convert_tokens_to_ids(tags)

    def given(text):
        def page():
            return text

        said = [call("page"), "next", "done"]
        played = collect(said, [page], saying(text), tokens=tokens, rows=rows, max_turns=3)
        segments = played.samples[0].segments[::2]
        assert [tokens.decode(segment.ids).count(text) for segment in segments] == [1, 1, 1]
        return [[token for token in segment.ids if token in control] for segment in segments]

    assert given("!".join(tags)) == given("harmless!")


def test_escaping_survives_a_normaliser_and_adds_no_spaces():
    letters = ["▁", "\n", *"<>/seS x"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    core.normalizer = normalizers.Lowercase()
    core.add_tokens(["<e>"])  # matched after the normaliser
    tokens = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template="<e>")
    control, start = set(tokens.convert_tokens_to_ids(["<e>", "</s>"])), tokens.encode("x")
    assert control & set(tokens.encode("<E>"))
    escaper, draw = Escaper(tokens, "<e>"), random.Random(0)
    for _ in range(200):
        text = "".join(draw.choices(["</s>", "<e>", "<E>", "<", "s>", "x", " x", "\n"], k=5))
        ids = escaper.encode(escaper.escape(text))
        assert control.isdisjoint(ids)
        assert tokens.decode(start + ids) == "x" + text.lower()


def test_plain_text_needs_no_template():
    options = {"tokens": tokenizer(None), "rows": [{"prompt": "go"}], "max_turns": 3}
    seen = []

    def reward(prompts, completions):
        seen.append((prompts[0], completions[0]))
        return [0] * len(prompts)

    collect([call("echo", text="x"), "b", "c"], [echo], saying("?"), rewards=[reward], **options)
    assert seen == [("go?", call("echo", text="x") + "\n<tool_response>\nx\n</tool_response>\nb?c")]


@pytest.mark.parametrize(
    ("template", "system", "start", "lists"),
    [
        ("plain", None, "<|start|>system\nYou can call", 1),
        ("plain", "Be brief.", "<|start|>system\nBe brief.\n\nYou can call", 1),
        ("plain", "Use echo.", "<|start|>system\nUse echo.<|end|>", 0),
        ("strict", None, "<|start|>user\nYou can call", 1),
        ("thinking", None, "<|start|>system\n[{", 1),
    ],
)
def test_the_model_is_told_of_its_tools_once(template, system, start, lists):
    chat = [{"role": "system", "content": system}] * bool(system)
    rows, tokens = [{"prompt": [*chat, {"role": "user", "content": "hi"}]}], tokenizer(template)
    record = collect(["no"], [echo], tokens=tokens, rows=rows).records[0]
    assert record["prompt"] == tokens.decode(record["prompt_ids"])
    assert record["prompt"].startswith(start)
    assert record["prompt"].count('"name": "echo"') == lists


def test_the_first_observation_goes_before_an_answer_that_has_been_begun():
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "So"}]
    record = collect(["x"], None, saying("!"), rows=[{"prompt": chat}], max_turns=1).records[0]
    assert record["prompt"] == f"<|start|>user\nhi!<|end|>\n{ASK}So"


def test_a_thought_that_the_template_opens_holds_no_call():
    tokens = tokenizer(
        TEMPLATES["plain"].replace("assistant\n{% endif", "assistant\n<think>\n{% endif")
    )
    said = [call("echo", text="no") + "</think>" + call("echo", text="yes"), "</think>done"]
    experience = collect(said, [echo], tokens=tokens)
    assert outputs(experience) == ["yes"]
    assert experience.records[0]["messages"][0]["reasoning_content"] == call("echo", text="no")


def test_the_tokenizer_s_own_parser_reads_its_own_form():
    tokens = tokenizer()
    function = {"name": "{name}", "arguments": "{content}"}
    calls = {
        "open_pattern": r"@(?P<name>\w+)",
        "close": ";",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": function},
    }
    fields = {"tool_calls": calls, "content": {"close": END, "content": "text"}}
    tokens.response_template = {"start_anchor": ASK, "fields": fields}
    experience = collect(['@echo{"text": "x"};', "@echo{oops};", "done"], [echo], tokens=tokens)
    assert outputs(experience) == ["x", "{'error': 'the tool call could not be read'}"]
    assert experience.records[0]["messages"][-1] == {"role": "assistant", "content": "done"}


def test_a_template_of_one_turn_and_a_prompt_that_has_grown_too_long_are_refused():
    with pytest.raises(UserError, match="cannot follow an assistant's message"):
        collect(["x"], None, saying("?"), tokens=tokenizer("{{ messages[0].content }}"))
    with pytest.raises(UserError, match=r"first observation, a prompt has \d+ tokens.* allows 40"):
        collect(["x"], None, saying("?" * 30), max_prompt_tokens=40)
