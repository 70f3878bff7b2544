"""PPO's critic: a value head, on the policy or on a model of its own."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.initialization import no_init_weights

from rl_engine.errors import UserError
from rl_engine.llm.config import TrainerConfig
from rl_engine.llm.data.prompts import context_of
from rl_engine.llm.model import loading, lora, multimodal, quantized, storage, tokenizer_loading
from rl_engine.llm.model.batching import MicroBatch
from rl_engine.llm.model.policy import LanguagePolicy
from rl_engine.llm.samples import Sample
from rl_engine.runs import published

_UNNAMED = ("shared", "copy")
_FOLDER = "critic"


class Critic:
    """Estimates the return before each token, from the hidden state that predicts the token.

    `name` is "shared", "copy" or a model's name, and a loaded `model` takes its place. `resumed` is
    the run whose checkpoint will be loaded.
    """

    def __init__(
        self,
        policy: LanguagePolicy,
        config: TrainerConfig,
        name: str,
        model: Any = None,
        resumed: Path | None = None,
    ) -> None:
        source = name if model is None else model
        self._named = model is None and source not in _UNNAMED
        source = (self._named and kept_source(resumed)) or source
        self.shared = source == "shared"
        self.body = policy
        if not self.shared:
            with _about_the_critic():
                own = _own_model(policy, source, config, resumed)
                self.body = LanguagePolicy(own, config, trains_head=False, world=policy.world)
        self.head = torch.nn.utils.skip_init(
            torch.nn.Linear, self.body.hidden_size, 1, device=policy.world.device or policy.device
        )
        # At 0 it neither misleads the first advantages, nor sends noise into a shared model.
        score = None if source in _UNNAMED else _score_head(source)
        with torch.no_grad():
            self.head.weight.copy_(0.0 if score is None else score)
            self.head.bias.zero_()
        if not self.shared:
            self.body.distribute()

    def named_parameters(self) -> Iterator[tuple[str, torch.nn.Parameter]]:
        """Yield the weights that are not the policy's."""
        yield from self.head.named_parameters("head")
        if not self.shared:
            yield from self.body.model.named_parameters("model")

    def keep_base(self, tokenizer: Any, run: Path) -> None:
        """Copy the base of a named critic's adapter into the run. Every rank must call this."""
        if self._named and lora.has_adapter(self.body.model):
            with self.body.whole_on_first_rank() as leads:
                if leads:
                    loading.keep_base(self.body.model, tokenizer, run / _FOLDER)

    def check_fits(self, samples: Iterable[Sample]) -> None:
        """Refuse samples longer than the critic's context, which may be less than the policy's."""
        context = context_of(self.body.model.config.get_text_config())
        longest = max((len(sample.ids) for sample in samples), default=0)
        if context and longest > context:
            raise UserError(
                f"a prompt and its completion have {longest} tokens, but the critic's context is "
                f"{context}. Lower --max-new-tokens or --max-prompt-tokens, or use another critic"
            )

    def values(self, batch: MicroBatch) -> Tensor:
        """Return the values `[N]` of a micro-batch of `body`."""
        return self.read(self.body.hidden_states(batch))

    def read(self, hidden: Tensor) -> Tensor:
        return self.head(hidden.float())[:, 0]

    def state_dict(self) -> dict[str, Any]:
        own = {} if self.shared else loading.trained_state(self.body.model)
        return {"head": self.head.state_dict(), "model": own}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.head.load_state_dict(state["head"])
        if not self.shared:
            loading.load_weights(self.body.model, state["model"])


def kept_source(run: Path | None) -> str | None:
    """Return the run's own copy of the critic that it began with, if it keeps one."""
    return None if run is None else published.starting_point(run / _FOLDER)


def located(name: Any, *, may_be_gone: bool = False) -> str:
    """Make a value of `PPOConfig.critic` mean the same in any working directory."""
    try:
        with _about_the_critic():
            return name if name in _UNNAMED else str(loading.location(name))
    except UserError:
        if not may_be_gone:
            raise
        return str(Path(name).expanduser().resolve())


def check_source(source: Any, tokenizer: Any) -> None:
    """Refuse, before any weights load, a critic that would read the policy's ids as other words."""
    if source in _UNNAMED:
        return
    with _about_the_critic():
        loading.load_config(source)
        if loading.location(source) is None:
            return
        theirs = tokenizer_loading.load_tokenizer(None, source).get_vocab()
    if any(theirs.get(token, index) != index for token, index in tokenizer.get_vocab().items()):
        raise UserError(f"the critic {source} has another tokenizer than the policy")


@contextmanager
def _about_the_critic() -> Iterator[None]:
    """Name the critic in the loader's errors, whose "model" a user would take for the policy."""
    try:
        yield
    except UserError as error:
        raise UserError(f"critic (shared, copy or a model): {error}") from error


def _own_model(
    policy: LanguagePolicy, source: Any, config: TrainerConfig, resumed: Path | None
) -> Any:
    if source == "copy":
        # Frozen weights, such as an adapter's base, are not copied but shared.
        frozen: dict[int, Any] = {
            id(p): p for p in policy.model.parameters() if not p.requires_grad
        }
        if policy.sharded:  # or sharding one model would leave the other's weights whole
            frozen = {key: torch.nn.Parameter(p.data, False) for key, p in frozen.items()}
        for layer in filter(storage.is_quantized, policy.model.modules()):
            frozen |= {id(scales): scales for scales in layer.buffers()}
        return copy.deepcopy(policy.model, frozen)
    if isinstance(source, torch.nn.Module):
        trained = {id(p) for p in policy.model.parameters() if p.requires_grad}
        if not trained.isdisjoint(map(id, source.parameters())):
            raise UserError('it has weights of the policy itself; for that, set critic="shared"')
        if _has_score(source):  # It may be giving the rewards too, which must not move.
            # An adapter leaves its weights as they are, so those can be shared.
            same = source.parameters() if config.lora_rank else ()
            shared = {id(p): storage.alias(p) for p in same}
            source = _as_causal(copy.deepcopy(source, shared))
    objective = resumed and loading.saved_adapter(resumed, config, "objective")
    saved = objective["critic"]["model"] if objective else None
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # A reward model has no language head to report.
    try:
        model = loading.load_model(source, policy.device, config, saved, needs_head=False)
    finally:
        transformers.logging.set_verbosity(level)
    own, needed = (m.get_input_embeddings().weight.shape[0] for m in (model, policy.model))
    if own < needed:
        raise UserError(f"it has {own} embeddings, but the policy can sample {needed} ids")
    return model


def _as_causal(scorer: Any) -> Any:
    """Put a reward model's body under a language head, which is never trained or read."""
    with no_init_weights():  # The body that is made here is dropped before it takes any memory.
        model = multimodal.auto_class(scorer.config).from_config(scorer.config, dtype=scorer.dtype)
    for parameter in model.get_output_embeddings().parameters():
        torch.nn.init.zeros_(parameter)
    setattr(model, model.base_model_prefix, scorer.base_model)
    model.tie_weights()
    return model


def _has_score(model: Any) -> bool:
    return getattr(getattr(model, "score", None), "out_features", None) == 1


def _score_head(source: Any) -> Tensor | None:
    """Return the score's weights `[1, H]`, if `source` is a reward model with one output."""
    if (name := loading.location(source)) is not None:
        config = loading.load_config(name)
        scores = any(x.endswith("ForSequenceClassification") for x in config.architectures or ())
        if config.num_labels != 1 or not scores:
            return None
        place: dict[str, Any] = {"device_map": "cpu"} if quantized.method_of(config) else {}
        source = transformers.AutoModelForSequenceClassification.from_pretrained(
            name, trust_remote_code=False, **place
        )
    return source.score.weight.detach() if _has_score(source) else None
