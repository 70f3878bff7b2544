"""A transformers model, made ready for training.

- `loading` reads and writes models, with `checkpoint_files`, `adapter_base` and `multimodal`.
- `lora` and `lora_targets` add adapters.
- `head` finds out whether the fused ops can replace the output layer.
- `packing` lays samples out as a tree, and `attention_patch` lets the model attend over it.
- `fused` computes the usual decoder layer with our ops, and `patching` puts that in place.
- `activation_memory` checkpoints layers, and `offload` moves what they keep to the host.
- `tokenwise` finds MLPs and norms, and `pieces` runs them on a few tokens at a time.
"""
