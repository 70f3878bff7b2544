import pytest

from rl_engine.errors import UserError
from rl_engine.llm import DPOConfig, SFTConfig
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.data.demonstrations import Demonstrations
from rl_engine.llm.data.prompts import Codec
from tests.llm import tiny

# Like those of reasoning models, it keeps what stands before a "." only in the last turn.
FORGETFUL = (
    "{% for m in messages %}<s>{{ m.role[0] }}:"
    "{{ m.content if loop.last else m.content.split('.')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)


def encoded(row, template=None, kind=SFTConfig, **settings):
    """Each sample as text, with its trained tokens in brackets."""
    config, tokenizer, pairs = kind(**settings), tiny.tokenizer(), kind is DPOConfig
    tokenizer.chat_template = template or tokenizer.chat_template
    encoder = Demonstrations(Codec(tokenizer, tiny.model().config, config), config, pairs=pairs)
    samples = encoder.encode(
        load_prompts([row], config, "preferences" if pairs else "completions"), 0
    )
    return samples and [
        "".join(
            ("[{}]" if s.logprobs else "{}").format(tokenizer.decode(s.ids)) for s in x.segments
        )
        for x in samples
    ]


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "1+1=", "completion": "2"}, "1+1=[2</s>]"),
        ({"prompt": "1+1=", "completion": "2</s>"}, "1+1=[2</s>]"),
        ({"prompt": "ca", "completion": "b"}, "c[ab</s>]"),
        ({"text": "xyz"}, "x[yz</s>]"),
        (
            {"messages": chat("q", "r", "s", "t", "u")},
            "<s>u:q</s><s>a:[r</s>]<s>u:s</s><s>a:[t</s>]",
        ),
        (
            {"prompt": chat("q", "r", "s"), "completion": chat("s", "t")[1:]},
            "<s>u:q</s><s>a:r</s><s>u:s</s><s>a:[t</s>]",
        ),
    ],
)
def test_what_is_trained(row, expected):
    assert encoded(row) == [expected]


def test_each_turn_is_trained_in_the_context_it_would_be_sampled_in():
    assert encoded({"messages": chat("q", "hm.r", "s", "so.t")}, FORGETFUL) == [
        "<s>u:q</s><s>a:r</s><s>u:s</s><s>a:[so.t</s>]",
        "<s>u:q</s><s>a:[hm.r</s>]",
    ]


def test_a_token_that_spans_the_prompts_end_on_one_side_only():
    row = {"prompt": "ca", "chosen": "b", "rejected": "x"}
    assert encoded(row, kind=DPOConfig) == ["c[ab</s>]", "c[ax</s>]"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"max_tokens": 5}, "6 tokens where --max-tokens allows 5"),
        ({"max_prompt_tokens": 3}, "4 tokens"),
    ],
)
def test_a_long_row_is_refused_or_skipped_but_never_cut(settings, cause):
    row = {"prompt": "1+1=", "completion": "2"}
    with pytest.raises(UserError, match=f"^data row 0: the .*{cause}"):
        encoded(row, **settings)
    assert encoded(row, long_prompts="skip", **settings) is None


def test_a_chat_with_no_answer_is_refused():
    with pytest.raises(UserError, match="assistant"):
        encoded({"messages": chat("q")})


def test_a_users_turn_on_one_side_of_a_pair_is_not_trained():
    row = {"prompt": chat("q"), "chosen": "r", "rejected": chat("more", "s")}
    assert encoded(row, kind=DPOConfig) == [
        "<s>u:q</s><s>a:[r</s>]",
        "<s>u:q</s><s>u:more</s><s>a:[s</s>]",
    ]


def test_tool_calls_are_trained_or_refused_but_never_dropped():
    question, answer = chat("q", "")
    row = {"messages": [question, answer | {"tool_calls": [{"function": {"name": "add"}}]}]}
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}</s>"
    template = tiny.tokenizer().chat_template.replace("</s>", calls)
    assert encoded(row, template) == ["<s>u:q</s><s>a:[add</s>]"]
    with pytest.raises(UserError, match="leaves out tool_calls"):
        encoded(row)


@pytest.mark.parametrize("kind", [SFTConfig, DPOConfig])
def test_reasoning_is_trained_or_refused_but_never_dropped(kind):
    def template(change):
        return tiny.tokenizer().chat_template.replace("m.content", f"m.content{change}")

    answer = "<think>\nhm\n</think>\n\nr"
    row = {"prompt": chat("q"), "completion": answer, "chosen": answer, "rejected": "no"}
    rewriting = template(".replace('<think>', '').replace('</think>', '=').replace('\\n', '')")
    assert encoded(row, rewriting, kind)[0] == "<s>u:q</s><s>a:[hm=r</s>]"
    with pytest.raises(UserError, match="leaves out part of the assistant's message"):
        encoded(row, template(".split('</think>')[-1]"), kind)


def test_a_template_that_ends_a_turn_only_by_opening_the_next_still_teaches_stopping():
    template = tiny.tokenizer().chat_template.replace("</s>", "")
    assert encoded({"messages": chat("q", "r", "s", "t")}, template) == [
        "<s>u:q<s>a:[r]<s>u:s<s>a:[t</s>]"
    ]
