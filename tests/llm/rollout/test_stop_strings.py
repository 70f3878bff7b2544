import random

import pytest
from tokenizers import decoders

from rl_engine.llm.rollout.sampling import StopStrings

PIECES = ["a", "▁a", "▁", "b", "ab", "b▁", "\n", "a\n\nb", "", "<0xC3>", "<0xA9>", "<0xE2>"]
PIECES += ["<0x82>", "<0xAC>"]
# As in Llama's tokenizer: bytes that make up a character, and no space before the first word.
DECODER = decoders.Sequence(
    [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
)
UNITS = [[i] for i in range(9)] + [[9, 10], [11, 12, 13]]


def decode(ids):
    pieces = [PIECES[i] for i in ids if PIECES[i]]
    return DECODER.decode(pieces) if pieces else ""


@pytest.mark.parametrize("strings", [["aba"], [" a"], ["a "], ["\n\n", "bb"], ["é"], ["€é", "a€"]])
def test_it_stops_where_decoding_everything_would(strings):
    draw, stops, ends = random.Random(0), StopStrings(strings, decode), set()
    for _ in range(200):
        ids = [token for unit in draw.choices(UNITS, k=20) for token in unit]
        lengths = range(1, len(ids) + 1)
        end = next((n for n in lengths if any(s in decode(ids[:n]) for s in strings)), None)
        assert next((n for n in lengths if stops.completed(ids[:n])), None) == end
        ends.add(end)
    assert len(ends) > 10


def test_most_tokens_cost_no_decoding_and_the_rest_only_a_tail():
    lengths = []
    stops = StopStrings(["b\n"], lambda ids: lengths.append(len(ids)) or decode(ids))
    ids = [0, 1, 2, 0, 6] * 100
    assert not any(stops.completed(ids[:n]) for n in range(1, len(ids) + 1))
    assert len(lengths) == 4 + 100
    assert max(lengths) == 3
