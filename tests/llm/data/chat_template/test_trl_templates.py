"""Every template in TRL's package, against transformers' own rendering."""

import json
import re
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

from rl_engine.errors import UserError
from tests.llm.data.chat_template import real
from tests.llm.data.chat_template.real import EOS, assistant, calling, user

SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = user("Name a fruit.")
ARGUMENTS = {"word": 'it\'s "é", (a=1)\nb', "pages": [1, 2]}
MANUAL = (Path(__file__).parents[4] / "docs/chat-templates.md").read_text("utf-8")
REFUSED = {
    heading: set(re.findall(r"`(\w+)`", text.strip().rpartition("\n\n")[2]))
    for heading, text in re.findall(r"^### (.+)\n([^#]*)", MANUAL.partition("## Refused")[2], re.M)
}


def look(word: str, pages: list[int]):
    """Look a word up.

    Args:
        word: The word.
        pages: Where to look.
    """
    return "Found" if {"word": word, "pages": pages} == ARGUMENTS else "Wrong"


class Oracle:
    """transformers' rendering, of messages in the shape that each family's makers document."""

    def __init__(self, name, tokens, tools=None):
        self._name, self._tokens, self._tools = name, tokens, tools

    def __call__(self, chat, prompt=False):
        if re.match("idefics|smolvlm|llava", self._name):
            chat = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
        if re.fullmatch(r"deepseekv3(_v\d)?", self._name):
            text = json.dumps(ARGUMENTS, ensure_ascii=False)
            chat = [calling(text) if "tool_calls" in m else m for m in chat]
        options = {"tokenize": False, "add_generation_prompt": prompt, "tools": self._tools}
        return self._tokens.apply_chat_template(chat, **options)

    def check(self, runs, chat):
        """Each assistant's message is trained once, after its prompt. Returns their texts."""
        places = [i for i, message in enumerate(chat) if message["role"] == "assistant"]
        assert len(runs) == len(places)
        texts = []
        for i in places:
            prompt, whole = self(chat[:i], prompt=True), self(chat[: i + 1])
            (text,) = [text for before, text in runs if before == self._tokens.encode(prompt)]
            texts.append(text)
            if self._name.startswith("llama3_1_v2"):  # It always opens another turn.
                whole = whole.rpartition("<|start_header_id|>")[0]
            # An end may be added where the template writes no token that stops the sampler.
            if not whole.endswith(text):
                text = re.sub(r"<\|(eos|user|observation)\|>$", "", text)
            if whole.startswith(prompt):
                assert text == whole[len(prompt) :]
            else:
                assert whole.endswith(text)
                assert chat[i]["content"] in text
                assert not re.search(r"assistant(?!>\n)|model\n|INST|Assistant", text)
                assert not any(m["content"] in text for m in chat[:i] if m["content"])
        return texts


def check_answers(name, tokens):
    """Returns the reasons for which chats were refused."""
    oracle, refused = Oracle(name, tokens), set()
    try:
        real.trained(tokens, {"messages": [SYSTEM, QUESTION, assistant("Pear")]})
        system = [SYSTEM]
    except UserError:
        with pytest.raises(Exception, match="role"):
            oracle([SYSTEM, QUESTION])
        system = []
        refused.add("A system message")
    chat = [*system, QUESTION, assistant("Pear", reasoning_content="Hmm"), user("More.")]
    chat.append(assistant("Plum"))
    try:
        runs = real.trained(tokens, {"messages": chat})
    except UserError as error:
        if "turns reasoning off" not in str(error):
            raise
        refused.add("Reasoning while it is turned off")
        chat[-3] = assistant("Pear")
        runs = real.trained(tokens, {"messages": chat})
    first, second = oracle.check(runs, chat)

    for prompt, turn, answer in [(chat[:-3], first, "Pear"), (chat[:-1], second, "Plum")]:
        record = real.sampled(tokens, [turn + "and on"], prompt)
        assert record["prompt"] == oracle(prompt, prompt=True)
        # It stops at the end of the turn: after that, a template writes only a space or an EOS.
        written = tokens.decode(record["completion_ids"])
        assert turn.startswith(written)
        assert turn.removeprefix(written).strip() in ("", EOS)
        (message,) = record["seen"]["completion"]
        assert message["content"] == record["seen"]["text"] == answer
        assert message.get("reasoning_content") == ("Hmm" if "Hmm" in turn else None)
        assert ("Hmm" in record["completion"]) == ("Hmm" in turn)
    return refused


def check_calls(name, tokens):
    tools = [get_json_schema(look)]
    oracle = Oracle(name, tokens, tools)
    result = {"role": "tool", "name": "look", "tool_call_id": "call00000", "content": "Found"}
    chat = [QUESTION, calling(ARGUMENTS)]
    try:
        runs = real.trained(tokens, {"messages": chat, "tools": tools})
    except UserError:
        # The template writes no calls, so the model is told of ours and answered all the same.
        call = json.dumps({"name": "look", "arguments": ARGUMENTS})
        ((_, turn),) = real.trained(tokens, {"messages": [QUESTION, assistant("Pear")]})
        turns, given = [turn.replace("Pear", f"<tool_call>{call}</tool_call>"), turn], None
    else:
        (turn,) = oracle.check(runs, chat)
        as_text = [QUESTION, calling(json.dumps(ARGUMENTS), content=None)]
        assert real.trained(tokens, {"messages": as_text, "tools": tools}) == runs
        given = oracle([*chat, result], prompt=True)
        turns = [turn, EOS]
        if name.startswith("glm"):  # Its models end a call by opening the result.
            turns[0] = turn.removesuffix(EOS).removesuffix("<|observation|>") + "<|observation|>"

    record = real.sampled(tokens, [turn + "and on" for turn in turns], [QUESTION], [look])
    first, found, _ = record["messages"]
    function = {"name": "look", "arguments": first["tool_calls"][0]["function"]["arguments"]}
    assert first == assistant("", tool_calls=[{"type": "function", "function": function}])
    assert (found["content"], record["tool_failures"]) == ("Found", {})
    (_, end), (start, _) = record["turns"]
    between = tokens.decode(record["completion_ids"][end:start])
    assert "Found" in between
    assert "and on" not in record["completion"]
    if given is None:
        return {"Training on tool calls"}
    assert given.endswith(between)
    # Nothing is missing between the two. OLMo 3 respells its EOS once the chat goes on.
    ended = tokens.decode(record["completion_ids"][:end]).replace(EOS, "<|im_end|>")
    assert given.removesuffix(between).replace(EOS, "<|im_end|>")[-24:] == ended[-24:]
    return set()


@pytest.mark.slow
@pytest.mark.parametrize("name", real.SOURCES)
def test_a_template_is_read_or_listed_as_refused(name):
    # Each family meets every kind of tokenizer, and each of its variants one.
    kinds = ["added"] if "_training" in name else ["special"]
    for kind in kinds if re.search(r"_training|_v\d", name) else ["special", "bytes"]:
        tokens = real.tokenizer(name, kind)
        refused = check_answers(name, tokens) | check_calls(name, tokens)
        assert refused == {reason for reason, names in REFUSED.items() if name in names}


def test_the_manual_lists_only_templates_that_exist():
    assert len(real.SOURCES) > 100
    assert set().union(*REFUSED.values()) <= real.SOURCES.keys()
