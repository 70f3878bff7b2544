import pytest
from tokenizers import processors

from rl_engine.errors import UserError
from rl_engine.llm import GRPOConfig
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.data.prompts import Codec, PromptStream
from tests.llm import tiny

USER = {"role": "user", "content": "hi"}


def stream(prompts, tokenizer=None, model=None, **settings):
    config = GRPOConfig(**{"max_new_tokens": 120, "shuffle": False, **settings})
    codec = Codec(tokenizer or tiny.tokenizer(), (model or tiny.model()).config, config)
    return PromptStream(load_prompts([{"prompt": p} for p in prompts]), codec, config)


def texts(prompts):
    return [prompt.text for prompt in prompts]


def test_each_pass_takes_every_row_once_in_an_order_from_the_seed():
    order = texts(stream("cdefgh", shuffle=True).take(12))
    assert sorted(order[:6]) == sorted(order[6:]) == [*"cdefgh"]
    assert order[:6] != order[6:]
    assert order != texts(stream("cdefgh", shuffle=True, seed=1).take(12))
    later = stream("cdefgh", shuffle=True)
    later.position = 5
    assert texts(later.take(7)) == order[5:]
    assert texts(stream("cde").take(4)) == [*"cdec"]


def test_every_kind_of_prompt_gets_one_bos():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    prompts = ["hi", "<s>hi", [USER], [USER, {"role": "assistant", "content": "so"}]]
    taken = stream(prompts, tokenizer, max_new_tokens=4).take(4)
    assert [tokenizer.decode(prompt.segment.ids) for prompt in taken] == [
        *("<s>hi", "<s>hi"),
        *("<s>u:hi</s><s>a:", "<s>u:hi</s><s>a:so"),
    ]


def test_a_long_prompt_is_refused_or_skipped_with_its_row(caplog):
    prompts = ["c" * 8, "d" * 9, "e"]
    with pytest.raises(UserError, match=r"row 1: .*9 tokens .*context of 128 .*allows 8"):
        stream(prompts)
    with pytest.raises(UserError, match=r"row 0: .*--max-prompt-tokens allows 3"):
        stream(prompts, max_prompt_tokens=3)
    assert texts(stream(prompts, long_prompts="skip").take(4)) == ["c" * 8, "e"] * 2
    assert caplog.text.count("row 1") == 1
    with pytest.raises(UserError, match="every prompt is too long"):
        stream(prompts[1:2], long_prompts="skip")
    with pytest.raises(UserError, match="no room for a prompt"):
        stream(prompts, max_new_tokens=128)


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "no chat template"), ("{{ raise_exception('no users') }}", "no users")],
)
def test_a_chat_prompt_that_cannot_be_rendered_names_its_row(template, message):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=f"row 1: .*{message}"):
        stream(["hi", [USER]], tokenizer)


def test_a_token_that_the_model_lacks_is_refused():
    with pytest.raises(UserError, match=r"row 0: .*only 20 embeddings"):
        stream(["z"], model=tiny.model(vocab_size=20))


def test_template_variables_and_tools_come_from_the_run_and_the_row():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{{ a }}{{ b }}{% for t in tools or [] %}{{ t.name }}{% endfor %}:{{ messages[0].content }}"
    )
    rows = [
        {},
        {"chat_template_kwargs": {"a": None, "b": "y"}, "tools": ["a name"]},
        {"chat_template_kwargs": '{"a": "z"}', "tools": [{"name": "f"}]},
        {"chat_template_kwargs": {"tokenize": 1}},
    ]
    data = load_prompts([{"prompt": [USER], **row} for row in rows])
    config = TrainerConfig(chat_template_kwargs={"a": "c", "b": "d"})
    codec = Codec(tokenizer, tiny.model().config, config)
    assert texts(codec.encode_all(data, range(3))) == ["cd:hi", "cy:hi", "zdf:hi"]
    codec = Codec(tokenizer, tiny.model().config, config, tools=[{"name": "g"}])
    assert codec.encode(data, 2).text == "zdg:hi"
    with pytest.raises(UserError, match="row 3: chat_template_kwargs cannot set tokenize"):
        codec.encode(data, 3)
