"""The chat templates in TRL's package, each with a byte-level tokenizer."""

import functools
import importlib.util
import re
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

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
