"""Checkpoints of any size with random weights, and a task whose lengths are known beforehand.

As a program, it writes a model that `benchmarks.grpo_step` takes as `--model`:

python -m benchmarks.random_models hybrid FOLDER
"""

import argparse
import json
import math
import random
import struct
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from rl_engine.llm.model import multimodal, processor

_SHARD_BYTES = 4 * 10**9
_NOISE_VALUES, _PIECE_BYTES = 1 << 23, 1 << 16
_SPARSE_STRIDE = 16

Shapes = dict[str, tuple[int, ...]]

IMAGE_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS: dict[str, dict[str, Any]] = {
    # Qwen3.5-0.8B's heads and about its proportions, at SmolLM2-135M's width and size.
    "hybrid": {
        "model_type": "qwen3_5_text",
        "hidden_size": 576,
        "intermediate_size": 2304,
        "layer_types": 4 * [*3 * ["linear_attention"], "full_attention"],
        "num_hidden_layers": 16,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "tie_word_embeddings": True,
    },
}


def number_tokenizer(vocab: int, *, stops: bool = False) -> Any:
    """Token i is the word str(i). Unless token 1 `stops` them, completions have full length.

    Give a trainer this object: from a Qwen2's folder, transformers would rebuild it as a BPE.
    """
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(vocab)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    end = tokenizers.AddedToken("1", single_word=True) if stops else None
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=end)


def image_processor(tokenizer: Any) -> Any:
    """Qwen3-VL's, with a token for each 32 x 32 pixels. It adds `IMAGE_TOKENS` to `tokenizer`."""
    tokenizer.add_special_tokens({"extra_special_tokens": [*IMAGE_TOKENS.values()]})
    tokenizer.chat_template = (
        "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
        "{% else %}{% for part in message.content %}"
        "{{ part.text or '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}{% endif %}"
        "{{ ' 1' * (message.role == 'assistant') }}{% endfor %}"
    )
    images = transformers.Qwen2VLImageProcessorPil(patch_size=16)
    return processor.assemble("Qwen3VLProcessor", images, tokenizer, {})


def random_text(draw: random.Random, tokens: int, vocab: int) -> str:
    """Text of that many tokens of `number_tokenizer`, none of which stops."""
    return "".join(f" {draw.randrange(2, vocab)}" for _ in range(tokens))


def place_in_batch(completions: list[str], **_: Any) -> list[float]:
    """A reward that differs within every group, so that every group has a gradient."""
    return [i / len(completions) for i in range(len(completions))]


def write_checkpoint(folder: Path, config: Any, *, sparse: bool = False) -> None:
    """Write a bf16 model to a new or empty folder, holding 16 MB of it at a time.

    With `sparse`, 15/16 of each layer's matrices are holes in the files, which read as zeros. The
    model then takes the same memory and a fifth of the disk.
    """
    noise = torch.randn(_NOISE_VALUES, generator=torch.Generator().manual_seed(0)) * 0.02
    values, shards = _bytes_of(noise), _shards(_stored_shapes(config))
    files = {f"model-{i:05}-of-{len(shards):05}.safetensors": x for i, x in enumerate(shards, 1)}
    folder.parent.mkdir(parents=True, exist_ok=True)
    # It is renamed at the end, so that a folder which exists is whole.
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        (partial := Path(temporary, "model")).mkdir()
        for file, shapes in files.items():
            _write_shard(partial / file, shapes, values, sparse)
        index = {
            "metadata": {"total_size": sum(_size(s) for x in shards for s in x.values())},
            "weight_map": {name: file for file, shapes in files.items() for name in shapes},
        }
        (partial / "model.safetensors.index.json").write_text(json.dumps(index))
        config.save_pretrained(partial)
        text = config.get_text_config()
        stops = text.eos_token_id is not None
        number_tokenizer(text.vocab_size, stops=stops).save_pretrained(partial)
        partial.rename(folder)


def write_model(folder: Path, name: str) -> int:
    """Write one of `MODELS` in bf16, as transformers initialises it, and count its weights."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    ids = {x: getattr(tokenizer, x) for x in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = transformers.AutoConfig.for_model(**MODELS[name], vocab_size=len(tokenizer), **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def _stored_shapes(config: Any) -> Shapes:
    """The tensors as the hub's checkpoints hold them: tied ones once, and each expert apart."""
    with torch.device("meta"):
        model = multimodal.auto_class(config).from_config(config, dtype=torch.bfloat16)
    config.architectures, config.dtype = [type(model).__name__], torch.bfloat16
    saved = model.state_dict().keys()
    buffers = {name: x for name, x in model.named_buffers() if name in saved}
    stored = revert_weight_conversion(model, dict(model.named_parameters()) | buffers)
    return {name: tuple(x.shape) for name, x in stored.items()}


def _size(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def _bytes_of(x: torch.Tensor) -> memoryview:
    return x.bfloat16().view(torch.uint8).numpy().data


def _shards(shapes: Shapes) -> list[Shapes]:
    shards: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        if _size(shape) > room:
            shards.append({})
            room = _SHARD_BYTES
        shards[-1][name] = shape
        room -= _size(shape)
    return shards


def _write_shard(path: Path, shapes: Shapes, noise: memoryview, sparse: bool) -> None:
    """Write a safetensors file. Norms' scales are 1, and all else is runs of `noise`."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + _size(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    draw = random.Random(path.name)
    with path.open("wb") as file:
        base = file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            start, size = base + header[name]["data_offsets"][0], _size(shape)
            if name.endswith("norm.weight"):
                file.seek(start)
                file.write(_bytes_of(torch.ones(shape)))
                continue
            stride = _SPARSE_STRIDE if sparse and ".layers." in name else 1
            for offset in range(0, size, stride * _PIECE_BYTES):
                source = draw.randrange(0, len(noise) - _PIECE_BYTES, 2)
                file.seek(start + offset)
                file.write(noise[source : source + min(_PIECE_BYTES, size - offset)])
        file.truncate(base + end)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder", type=Path, help="new or empty")
    options = parser.parse_args()
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} exists, and is not an empty folder")
    print(f"{write_model(options.folder, options.model) / 1e6:.1f}M weights in {options.folder}")


if __name__ == "__main__":
    main()
