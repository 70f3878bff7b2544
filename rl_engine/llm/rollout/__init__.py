"""The built-in engines that sample completions. `protocol` has the interface, shared with vLLM.

`packed` is the fast engine. Its `scheduler` decides which completions run, its `kv_cache` holds
their keys and values in blocks, and its `model_runner` runs the model on them, and decodes a
`decoding_batch` in `cuda_graphs`. `padded` is the fallback for models that cannot be packed. Both
have the settings and the random numbers of `sampling`. `lengths` predicts which prompts run long.
"""
