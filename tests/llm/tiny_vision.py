"""Tiny random models that take images, with working processors, made with no network."""

import copy
import hashlib

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models

from rl_engine.llm.model import processor as processors
from rl_engine.llm.samples import Media, Segment
from tests.llm import tiny

_QWEN = {
    "class": "Qwen3VLProcessor",
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": (
        "Qwen2VLImageProcessorPil",
        {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 1024}},
    ),
    "ids": {name: name for name in ("image", "video", "vision_start", "vision_end")},
}
_IDEFICS = {
    "class": "Idefics3Processor",
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
    "more": [
        "<end_of_utterance>",
        "<global-img>",
        *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
    ],
    "placeholder": "<image>",
    "images": (
        "Idefics3ImageProcessorPil",
        {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    ),
    "processor": {"image_seq_len": 4},
    "ids": {"image": "image"},
    "vision": {"image_size": 16},
    "config": {"scale_factor": 2, "pad_token_id": 0},
}
_FAMILIES = {
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "gemma3": {
        "class": "Gemma3Processor",
        "tokens": {
            "image_token": "<image_soft_token>",
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
        },
        "placeholder": "<start_of_image>",
        "images": ("Gemma3ImageProcessorPil", {"size": {"height": 24, "width": 24}}),
        "processor": {"image_seq_length": 9},
        "ids": {name: name for name in ("image", "boi", "eoi")},
        "vision": {"image_size": 24, "vision_use_head": False},
        "config": {"mm_tokens_per_image": 9},
    },
    "idefics3": _IDEFICS,
    "smolvlm": {
        **_IDEFICS,
        "class": "SmolVLMProcessor",
        "images": ("SmolVLMImageProcessorPil", _IDEFICS["images"][1]),
    },
    "gemma4": {
        "class": "Gemma4Processor",
        "tokens": {
            "image_token": "<|image|>",
            "video_token": "<|video|>",
            "audio_token": "<|audio|>",
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "placeholder": "<|image|>",
        "images": (
            "Gemma4ImageProcessorPil",
            {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        ),
        "ids": {name: name for name in ("image", "video", "audio", "boi", "eoi")},
        "vision": {"position_embedding_size": 160, "pooling_kernel_size": 2},
    },
    "mistral3": {
        "class": "PixtralProcessor",
        "tokens": {"image_token": "[IMG]"},
        "more": ["[IMG_BREAK]", "[IMG_END]"],
        "placeholder": "[IMG]",
        "images": ("PixtralImageProcessorPil", {"patch_size": 4, "size": {"longest_edge": 32}}),
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
        "ids": {"image": "image"},
        "vision": {"image_size": 32},
    },
}
FAMILIES = tuple(_FAMILIES)
VOCAB_SIZE = 64
CONTEXT = 512

_CHAT_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{{ '\\n' }}{% endif %}"
)


def tokenizer(family):
    """That of `tiny`, with the family's image tokens and the signs that spell them.

    Two line breaks are one token, so Gemma 3's expansion merges with the text beside it.
    """
    spec, vocabulary = _FAMILIES[family], tiny.tokenizer().get_vocab()
    for token in ("\n\n", *"<>|_"):
        vocabulary[token] = len(vocabulary)
    core = Tokenizer(models.BPE(vocabulary, merges=[("a", "b"), ("\n", "\n")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens([*spec["tokens"].values(), *spec.get("more", ())])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=dict(spec["tokens"]),
        chat_template=_CHAT_TEMPLATE.replace("PLACEHOLDER", spec["placeholder"]),
    )


def processor(family):
    """transformers' own processor of the family, for small images."""
    spec = _FAMILIES[family]
    kind, settings = spec["images"]
    images = processors.image_processor_class(kind)(**copy.deepcopy(settings))
    return processors.assemble(spec["class"], images, tokenizer(family), spec.get("processor", {}))


def model(family, *, seed=0, **overrides):
    """A model of one of `FAMILIES`. `overrides` go to the config of its text model."""
    spec, words = _FAMILIES[family], tokenizer(family)
    text, vision = copy.deepcopy(tiny.MULTIMODAL["idefics3" if family == "smolvlm" else family])
    text |= {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT}
    text |= {"bos_token_id": 1, "eos_token_id": tiny.EOS, "pad_token_id": 0}
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = VOCAB_SIZE
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | overrides,
        vision_config=vision | {"initializer_range": 0.15} | spec.get("vision", {}),
        **spec.get("config", {}),
    )
    for name in spec["ids"]:
        setattr(config, f"{name}_token_id", getattr(words, f"{name}_token_id"))
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        made = transformers.AutoModelForImageTextToText.from_config(config)
        for name, weight in made.named_parameters():
            # Gemma 3's starts at zero, and the others' are too small for an image to matter.
            if weight.ndim == 2 and any(part in name for part in ("projector", "connector")):
                weight.normal_(std=0.15)
    return made


def save(folder, family, **overrides):
    """Write a model and its processor to `folder`, and return its path as text."""
    model(family, **overrides).save_pretrained(folder)
    made = processor(family)
    made.tokenizer.save_pretrained(folder)
    for file, content in processors.files(made, {}).items():
        (folder / file).write_bytes(content)
    return str(folder)


def picture(seed=0, size=(24, 16)):
    """Coloured noise of this width and height. In Qwen the default is 2 rows of 3 tokens."""
    width, height = size
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(noise)


def prompt(family, text="what is it?", pictures=()):
    """A root segment, straight from the processor: a user's turn of `pictures`, then `text`."""
    made, pictures = processor(family), list(pictures)
    content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": text}]
    rendered = made.tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    images = [pictures] if pictures else None
    inputs = dict(
        made(text=[rendered], images=images, add_special_tokens=False, return_tensors="pt")
    )
    ids = inputs.pop("input_ids")[0].tolist()
    inputs.pop("attention_mask")
    key = hashlib.sha256(repr([(x.size, x.tobytes()) for x in pictures]).encode()).hexdigest()
    return Segment(ids, media=Media(key, inputs) if pictures else None)
