"""The built-in engines that sample completions. `protocol` has the interface, shared with vLLM.

`packed` is the fast engine. Its `scheduler` decides which completions run, its `kv_cache` holds
their keys and values in blocks, and its `model_runner` computes their logits. `padded` is the
fallback for models that cannot be packed. Both draw tokens in `sampling`, which calls `ops.sample`.
"""
