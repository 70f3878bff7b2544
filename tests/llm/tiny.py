"""Tiny random language models and a character-level tokenizer, made with no network."""

import copy
import string

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

EOS = 2
_SPECIAL = ["<unk>", "<s>", "</s>"]
# "ab" is one token, so tokenising sampled text again would change the ids.
_TOKENS = [*_SPECIAL, *string.ascii_lowercase, *string.digits, *" \n+-*=?.:", "ab"]
VOCAB_SIZE = len(_TOKENS)

_CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
_SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
PACKABLE = {
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, "tie_word_embeddings": True},
    # It makes a mask with a window of 0, which no layer uses.
    "qwen2_moe": {**_LLAMA, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3": {**_LLAMA, **_MIXED, "use_sliding_window": True},
    "qwen3_moe": {**_LLAMA, **_EXPERTS},
    "mistral": {**_LLAMA, "sliding_window": 4},
    "gemma2": {
        **_LLAMA,
        **_MIXED,
        "final_logit_softcapping": 1.5,
        "attn_logit_softcapping": 0.7,
        "query_pre_attn_scalar": 5,
        "attn_implementation": "eager",
    },
    "granite": {**_LLAMA, "logits_scaling": 3.0, "attention_multiplier": 0.2},
    "cohere": {**_LLAMA, "logit_scale": 0.35},
    "phi": {**_SIZES, "intermediate_size": 48},
    "gpt2": {**_SIZES, "scale_attn_by_inverse_layer_idx": True},
    "opt": {**_SIZES, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.15},
    # Its window reaches attention only through the mask.
    "phimoe": {**_LLAMA, "sliding_window": 4, "num_local_experts": 4},
}
HYBRID = {"lfm2": {**_LLAMA, "layer_types": ["conv", "full_attention"]}}
"""It is packed too. `families` has the others of its kind."""
FAMILIES = {
    **PACKABLE,
    **HYBRID,
    "bloom": _SIZES,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "rwkv": {"hidden_size": 32, "num_hidden_layers": 3, "rescale_every": 2},
}

_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_QWEN_VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "depth": 1,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
# The text model's settings and the vision tower's.
MULTIMODAL = {
    "gemma3": ({**_LLAMA, **_MIXED}, _VISION),
    "gemma4": (
        {
            **_LLAMA,
            "num_hidden_layers": 4,
            "layer_types": _MIXED["layer_types"] * 2,
            "sliding_window": 4,
            "num_kv_shared_layers": 2,
            "global_head_dim": 16,
            "vocab_size_per_layer_input": VOCAB_SIZE,
            "hidden_size_per_layer_input": 4,
            "final_logit_softcapping": 1.5,
        },
        {**_VISION, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "mistral3": (_LLAMA, {**_VISION, "head_dim": 8}),
    "idefics3": (_LLAMA, _VISION),
    "qwen3_vl": (
        {**_LLAMA, "rope_parameters": _MROPE},
        {**_QWEN_VISION, "deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (
        {
            **_LLAMA,
            "layer_types": ["linear_attention", "full_attention"],
            "rope_parameters": {**_MROPE, "partial_rotary_factor": 1.0},
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
        _QWEN_VISION,
    ),
    "llama4": (
        {**_LLAMA, "intermediate_size_mlp": 48, "num_local_experts": 4, "attention_chunk_size": 8},
        {**_VISION, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
}


def tokenizer():
    """Lower-case letters, digits and a few signs. The pad token is the EOS."""
    vocabulary = {token: index for index, token in enumerate(_TOKENS)}
    core = Tokenizer(models.BPE(vocabulary, merges=[("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=_CHAT_TEMPLATE,
    )


def model(family="llama", *, seed=0, **overrides):
    """A model of one of `FAMILIES` or `MULTIMODAL`, or of another like the Llama.

    `overrides` go to the config of its text model.
    """
    tokens = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": EOS, "pad_token_id": 0}
    if family in MULTIMODAL:
        text, vision = copy.deepcopy(MULTIMODAL[family])
        text = {**tokens, **text, **overrides}
        config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
        config.image_token_id = VOCAB_SIZE - 2  # so that it is sampled now and then
        kind = AutoModelForImageTextToText
    else:
        settings = {**tokens, **FAMILIES.get(family, _LLAMA), **overrides}
        config, kind = AutoConfig.for_model(family, **settings), AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return kind.from_config(config)


def policy(model, **settings):
    from rl_engine.llm import GRPOConfig
    from rl_engine.llm.model import loading
    from rl_engine.llm.model.policy import LanguagePolicy

    config = GRPOConfig(temperature=0.7, **settings)
    loaded = loading.load_model(model, torch.device("cpu"), config if config.train_vision else None)
    return LanguagePolicy(loaded, config)


def watch_shapes(model):
    """The shape of the token ids in each forward pass from now on."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append(tuple(args[0].shape))
    )
    return shapes


def save(folder, family="llama", **overrides):
    """Write a model and the tokenizer to `folder`, and return its path as text."""
    model(family, **overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


PROMPTS = [{"prompt": "what is " * (1 + i % 3) + f"{i}?", "answer": str(i)} for i in range(8)]


def spread(completion_ids):
    """A reward that differs between almost any two completions."""
    return [0.35 + sum(ids) % 11 / 7 for ids in completion_ids]


def trainer(out, policy=None, data=PROMPTS, rewards=(spread,), **options):
    """A small run. `options` are settings of `GRPOConfig` or arguments of `GRPOTrainer`."""
    from rl_engine.llm import GRPOConfig, GRPOTrainer

    names = ("tokenizer", "eval_data", "advantage_fn", "loss_fn", "resume", "workers")
    arguments = {name: options.pop(name) for name in names if name in options}
    if not isinstance(policy, str):
        arguments.setdefault("tokenizer", tokenizer())
    small = {"steps": 2, "prompts_per_step": 2, "group_size": 3, "max_new_tokens": 6, "lr": 3e-3}
    config = GRPOConfig(**{**small, "temperature": 0.7, "device": "cpu", **options})
    policy = model() if policy is None else policy
    return GRPOTrainer(policy, data, rewards=list(rewards), config=config, out=out, **arguments)
