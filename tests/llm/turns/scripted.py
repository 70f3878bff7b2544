"""A byte-level tokenizer, chat templates of several habits, and a model that reads a script."""

import json
from types import SimpleNamespace
from unittest.mock import patch

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

from rl_engine.llm import GRPOConfig, turns
from rl_engine.llm.data.dataset import load_prompts
from rl_engine.llm.data.prompts import Codec
from rl_engine.llm.generation import CompletionGenerator
from rl_engine.llm.rewards import TrainerState
from rl_engine.llm.rewards.scoring import Rewards
from rl_engine.llm.rollout.protocol import generate_turns
from rl_engine.llm.samples import Sample, Segment

END = "<|end|>"
CONFIG = LlamaConfig(max_position_embeddings=16384, eos_token_id=None)
_ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATES = {
    # Any role and no tools, with a newline after the end of a turn, like SmolLM2's.
    "plain": "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    + _ASK,
    # Like Qwen3's: results in one user's message, and only the last turn keeps its thinking.
    "thinking": (
        "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}{% if m.role == 'tool' %}"
        "{% if loop.previtem.role != 'tool' %}<|start|>user{% endif %}"
        "{{ '\\n' }}<tool_response>{{ m.content }}</tool_response>"
        "{% if loop.last or loop.nextitem.role != 'tool' %}<|end|>\n{% endif %}"
        "{% else %}<|start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
        "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>"
        "{% endfor %}<|end|>\n{% endif %}{% endfor %}" + _ASK
    ),
    # Like Llama 3.1's: one call at a time, and results as JSON.
    "single": (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
        "{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one') }}"
        "{% endif %}<|start|>assistant\n{{ m.tool_calls[0].function | tojson }}<|end|>"
        "{% elif m.role == 'tool' %}<|start|>{{ m.name }}\n{{ m.content | tojson }}<|end|>"
        "{% else %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>{% endif %}{% endfor %}"
        + _ASK
    ),
    # Like Gemma 2's.
    "strict": (
        "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}"
        "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + _ASK
    ),
    # Like Phi-3's, which drops other roles in silence.
    "deaf": (
        "{% for m in messages if m.role != 'tool' %}"
        "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + _ASK
    ),
}


def tokenizer(template="plain"):
    """Every byte, and `ab`. Like Qwen's, its tags are tokens that are not special."""
    alphabet = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, [("a", "b")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|start|>", END])
    core.add_tokens([AddedToken(tag) for tag in ("<tool_call>", "</tool_response>")])
    source = TEMPLATES.get(template, template)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=source)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    """A rollout in which the nth turn of each sample is the nth of `said`, or the last.

    A turn is text, to which the end is added, or ids. It is cut where the sampler would stop.
    """

    def __init__(self, said, tokens):
        encode = lambda turn: tokens.encode(turn + END) if isinstance(turn, str) else turn  # noqa: E731
        self._said = list(map(encode, said))

    def sync(self, weight_version):
        pass

    def generate(self, prompts, sampling, seed, reply=None):
        if reply:
            return generate_turns(self.generate, prompts, sampling, seed, reply)
        return [self._turn(p, sampling) for p in prompts for _ in range(sampling.completions)]

    def _turn(self, context, sampling):
        so_far = Sample(context, "stop", 0)
        whole = self._said[min(len(so_far.segments) // 2, len(self._said) - 1)]
        ids, stopped = [], False
        for token in whole[: sampling.max_new_tokens - len(so_far.completion_ids)]:
            ids.append(token)
            if stopped := token in sampling.stop_ids or sampling.stop_strings.completed(ids):
                break
        reason = "stop" if stopped or ids == whole else "length"
        return Sample(Segment(ids, context, [-1.0] * len(ids)), reason, 0)


def collector(
    said, tools=None, environment=None, *, tokens=None, rewards=(), rows=None, **settings
):
    """A function that collects one rollout of the script."""
    tokens = tokens or tokenizer()
    config = GRPOConfig(**{"group_size": 2, "max_new_tokens": 1500, **settings})
    interaction = turns.load(tools, environment)
    model = SimpleNamespace(config=CONFIG)
    codec = Codec(tokens, model.config, config, interaction and interaction.schemas)
    data = load_prompts(rows or [{"prompt": [{"role": "user", "content": "hi"}]}])
    policy = SimpleNamespace(model=model, packs=True)
    with patch("rl_engine.llm.generation.PackedRollout", return_value=Script(said, tokens)):
        made = CompletionGenerator(
            policy, codec, Rewards(rewards, optional=True), config, interaction
        )
    prompts = codec.encode_all(data, range(len(data)))
    return lambda step=0: made.collect(prompts, TrainerState(step))


def collect(*args, **options):
    return collector(*args, **options)()


def outputs(experience, sample=0):
    messages = experience.records[sample]["messages"]
    return [message["content"] for message in messages if message["role"] != "assistant"]
