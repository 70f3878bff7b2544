"""A transformers model, made ready for training.

- `loading` reads and writes models, with `checkpoint_files`, `adapter_base` and `multimodal`.
- `lora` and `lora_targets` add adapters.
- `head` finds out whether the fused ops can replace the output layer.
- `packing` lays samples out as a tree, and `attention_patch` lets the model attend over it.
- `fast_layers` and `activation_memory` save time and memory in a pass.
"""
