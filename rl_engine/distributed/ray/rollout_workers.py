"""Samples completions in Ray's workers, each of which runs the built-in engine on its own copy."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import ray
import torch
from torch import Tensor
from transformers.initialization import no_init_weights

from rl_engine.distributed.messages import decode, encode
from rl_engine.distributed.ray.payload import WorkerPayload, pack_payload, unpack_payload
from rl_engine.distributed.ray.workers import RayWorker, WorkerPool, wait_until_started
from rl_engine.errors import UserError
from rl_engine.llm import samples
from rl_engine.llm.config import RolloutConfig
from rl_engine.llm.data.prompts import Codec
from rl_engine.llm.generation import own_rollout
from rl_engine.llm.model import loading, lora, merging, quantized, storage
from rl_engine.llm.model.policy import DivergedError, LanguagePolicy
from rl_engine.llm.parallel.ranks import partition
from rl_engine.llm.rollout.protocol import ReplyFunction, Rollout, generate_turns
from rl_engine.llm.rollout.sampling import SamplingParams, StopStrings
from rl_engine.llm.samples import Sample, Segment
from rl_engine.runs.seeds import derive_seed

_CHUNK_BYTES = 64 << 20  # Weights go a chunk at a time, which bounds the copies in flight.


def pack_policy(
    policy: LanguagePolicy, tokenizer: Any, config: RolloutConfig, threads: int
) -> WorkerPayload:
    """Pack the model's architecture without its weights, so that a worker needs no model files."""
    model, adapters = policy.model, None
    quantized.check_dequantizable(model.config, "--collectors")
    if lora.has_adapter(model):
        model, adapters = model.get_base_model(), (model.peft_config, model.active_adapters)
    precision: Any = storage.PRECISIONS[policy.dtype]
    config = dataclasses.replace(config, precision=precision, gradient_checkpointing=False)
    content = type(model), merging.plain_config(model), adapters, tokenizer, config, threads
    return pack_payload(content, "the model's class or its tokenizer", "Train with no collectors")


class RolloutWorker(RayWorker):
    """Holds a copy of the model in a Ray actor, and samples from it."""

    _engine: Rollout | None = None

    def _prepare(self, payload: WorkerPayload) -> None:
        content, _ = unpack_payload(payload, self._stack, "the model")
        kind, model_config, adapters, tokenizer, self._config, threads = content
        torch.set_num_threads(threads)
        with no_init_weights():  # These weights are never touched, and so take no memory.
            model = kind._from_config(model_config, dtype=torch.float32)
        model.tie_weights()
        model = _with_adapters(model, *adapters) if adapters else model
        self._device = loading.pick_device("auto", model)
        self._model = loading.load_model(model, torch.device("cpu"), trains=False)
        self._codec = Codec(tokenizer, model_config, self._config)
        self._not_loaded = {name for name, _ in self._model.named_parameters()}

    def _load(self, chunk: bytes) -> None:
        (weights, constants, layers), _ = decode(chunk)
        for name, tensors in layers.items():
            self._load_quantized(name, tensors)
        own = dict(chain(self._model.named_parameters(), self._model.named_buffers()))
        weights |= {n: x for n, x in constants.items() if n in own and own[n].shape == x.shape}
        with torch.no_grad():
            for name, tensor in weights.items():
                if name not in own or own[name].shape != tensor.shape:
                    raise UserError(_mismatch_message(name))
                if name in self._not_loaded:  # It takes the dtype that the trainer holds it in.
                    own[name].data = tensor.to(self._device, copy=True)
                else:
                    own[name].copy_(tensor)
                self._not_loaded.discard(name)

    def _load_quantized(self, name: str, tensors: dict[str, Tensor]) -> None:
        from rl_engine.llm.model import quantized_layers

        if (layer := dict(self._model.named_modules()).get(name)) is None:
            raise UserError(_mismatch_message(name))
        quantized_layers.unpack(layer, tensors, self._device)
        self._not_loaded.discard(f"{name}.weight")

    def _generate(self, request: bytes) -> bytes | None:
        """Sample the requested completions. Returns None if the logits are not finite."""
        if self._not_loaded:
            raise UserError(_mismatch_message(min(self._not_loaded)))
        if self._engine is None:  # A policy probes its model, which needs the real weights.
            policy = LanguagePolicy(self._model.to(self._device), self._config)
            self._engine = own_rollout(policy, self._codec.tokenizer, self._config)
        (prompts, settings, seed), _ = decode(request)
        strings = StopStrings(settings["stop_strings"], partial(self._codec.decode, special=True))
        stops = {"stop_ids": frozenset(settings["stop_ids"]), "stop_strings": strings}
        contexts = [path.leaf for path in samples.from_state(prompts)]
        try:
            drawn = self._engine.generate(contexts, SamplingParams(**settings | stops), seed)
        except DivergedError:
            return None
        return encode([(s.leaf.ids, s.leaf.logprobs, s.finish_reason) for s in drawn])


class RayRollout:
    """A `Rollout` in the workers. Frozen weights, such as LoRA's base, are sent only once."""

    def __init__(self, pool: WorkerPool, policy: LanguagePolicy) -> None:
        self._pool, self._model, self._version = pool, policy.model, 0
        self._state: object = None
        self._saved = set(self._model.state_dict())
        # The config implies these, such as rotary frequencies, but a cast may have rounded them.
        self._quantized = {n: x for n, x in self._model.named_modules() if storage.is_quantized(x)}
        self._constants = {
            name: x.to("cpu", copy=True)
            for name, x in self._model.named_buffers()
            if name not in self._saved and name.rpartition(".")[0] not in self._quantized
        }

    def sync(self, weight_version: int) -> None:
        # Loading a checkpoint can change the weights and not the step; torch counts such writes.
        self._state = weight_version, sum(p._version for p in self._model.parameters())
        self._version = weight_version

    def generate(
        self,
        prompts: Sequence[Segment],
        sampling: SamplingParams,
        seed: int,
        reply: ReplyFunction | None = None,
    ) -> list[Sample]:
        if not prompts:
            return []
        if reply is not None:
            return generate_turns(self.generate, prompts, sampling, seed, reply)
        paths = [Sample(prompt, "stop", 0) for prompt in prompts]
        count, room = sampling.completions, sampling.completions * sampling.max_new_tokens
        shares = partition([len(path.ids) + room for path in paths], len(self._pool.workers))
        strings = sampling.stop_strings.strings if sampling.stop_strings else ()
        settings = vars(sampling) | {"stop_ids": sorted(sampling.stop_ids), "stop_strings": strings}
        requests = {
            i: (
                encode((samples.to_state([paths[j] for j in own]), settings, derive_seed(seed, i))),
            )
            for i, own in enumerate(shares)
            if own
        }
        groups: dict[int, list[Sample]] = {j: [] for j in range(len(prompts))}
        for i, answer in self._pool.run("generate", requests, self._supply).items():
            if answer is None:
                raise DivergedError(self._version, "logits")
            for n, (ids, logprobs, reason) in enumerate(decode(answer)[0]):
                j = shares[i][n // count]
                groups[j].append(Sample(Segment(ids, prompts[j], logprobs), reason, self._version))
        return [sample for group in groups.values() for sample in group]

    def _supply(self) -> None:
        """Send the current weights to each worker that lacks them."""
        pool, loaded = self._pool, self._pool.loaded
        while behind := [i for i, has in enumerate(loaded) if has.get("state", 0) != self._state]:
            wait_until_started(pool.workers)
            for i in behind:
                loaded[i]["alive"] = True
            for chunk in self._chunks(whole=any("state" not in loaded[i] for i in behind)):
                stored = ray.put(chunk)
                for i in behind:
                    if loaded[i]:
                        pool.workers[i].submit("load", stored)
                pool.wait()
            for i in behind:
                if loaded[i]:  # or else it has died meanwhile
                    loaded[i]["state"] = self._state

    def _chunks(self, *, whole: bool) -> Iterator[bytes]:
        model = self._model
        weights = ((name, p) for name, p in model.named_parameters() if whole or p.requires_grad)
        buffers = ((name, x) for name, x in model.named_buffers() if name in self._saved)
        chunk: dict[str, Tensor] = {}
        for name, tensor in chain(weights, buffers):
            owner, _, leaf = name.rpartition(".")
            if leaf == "weight" and owner in self._quantized:
                yield encode(({}, {}, {owner: self._quantized[owner].packed()}))
                continue
            chunk[name] = tensor.detach()
            if sum(x.nbytes for x in chunk.values()) >= _CHUNK_BYTES:
                yield encode((chunk, {}, {}))
                chunk = {}
        yield encode((chunk, self._constants if whole else {}, {}))


def _with_adapters(model: Any, configs: dict[str, Any], active: list[str]) -> Any:
    lora.check_installed()
    import peft

    for name, config in configs.items():
        if hasattr(config, "init_lora_weights"):  # Some would decompose weights that are not here.
            config.init_lora_weights = True
        if lora.has_adapter(model):
            model.add_adapter(name, config)
        else:
            model = peft.get_peft_model(model, config, adapter_name=name)
    model.base_model.set_adapter(active)
    return model


def _mismatch_message(name: str) -> str:
    return (
        f"a collector builds the model from its config, and its {name} then differs from the "
        "trainer's. Train a model that was changed in memory with no collectors"
    )
