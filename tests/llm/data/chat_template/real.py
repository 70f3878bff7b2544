"""The chat templates in TRL's package, each with a byte-level tokenizer."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rl_engine.llm import SFTConfig
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.data.demonstrations import Demonstrations
from rl_engine.llm.data.prompts import Codec
from tests.llm.turns import scripted

_FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(_FOLDER.glob("*.jinja"))}
BOS, EOS = "<|bos|>", "<|eos|>"
KINDS = ("special", "added", "bytes")
_MARKER = re.compile(r"""<\|"\|>|<[|/\uff5c]?[\w\u2581]+[|\uff5c]?>|\[/?[A-Z_]{4,}\]""")


@functools.cache
def _core():
    # The merge spans the end of some prompts, such as Qwen3.5's "<think>\n".
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, [("Ċ", "Ċ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return core


def tokenizer(name, kind="special"):
    """The template's markers are special tokens, ordinary tokens, or spelt out. None is the EOS."""
    source = SOURCES.get(name, name)
    made = PreTrainedTokenizerFast(
        tokenizer_object=_core(), bos_token=BOS, eos_token=EOS, chat_template=source
    )
    if kind != "bytes":
        markers = sorted(set(_MARKER.findall(source)))
        made.add_tokens([AddedToken(m, special=kind == "special") for m in markers])
    return made


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def calling(*arguments, content=""):
    calls = [
        {"id": f"call{i:05}", "type": "function", "function": {"name": "look", "arguments": one}}
        for i, one in enumerate(arguments)
    ]
    return assistant(content, tool_calls=calls)


def trained(tokens, row, kind=SFTConfig, **settings):
    """Each run of trained tokens in a row, as the ids before it and its own text."""
    config, pairs = kind(**settings), kind is not SFTConfig
    encoder = Demonstrations(Codec(tokens, scripted.CONFIG, config), config, pairs=pairs)
    data = load_prompts([row], config, "preferences" if pairs else "completions")
    runs = []
    for sample in encoder.encode(data, 0):
        before = []
        for segment in sample.segments:
            if segment.logprobs:
                runs.append((before, tokens.decode(segment.ids)))
            before = before + segment.ids
    return runs


def sampled(tokens, turns, prompt, tools=None, **settings):
    """The record of a sample whose turns are given, and what a reward function got for it."""
    seen = {}

    def reward(completions):
        seen["completion"] = completions[0]
        return [0.0] * len(completions)

    def verl_reward(solution_str):
        seen["text"] = solution_str
        return 0.0

    said = [tokens.encode(turn, add_special_tokens=False) for turn in turns]
    options = {"tokens": tokens, "rows": [{"prompt": prompt}], "rewards": [reward, verl_reward]}
    return scripted.collect(said, tools, **options, **settings).records[0] | {"seen": seen}
