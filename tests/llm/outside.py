"""Objectives as a user would write them, each with its loss written out for whole samples."""

from dataclasses import dataclass

import torch

from rl_engine import Objective, llm


@dataclass(frozen=True)
class SquaredConfig(llm.SupervisedConfig):
    power: float = 2.0
    """The power of the error."""


class Squared(Objective):
    """Not linear in a sample's log-prob. It has a column, a reference and state of all kinds."""

    Config = SquaredConfig
    average_over = "samples"
    needs_reference = True

    def build(self):
        self.width = self.policy.hidden_size  # Under FSDP the weights are sharded by now.
        self.offset = torch.nn.Linear(1, 1)
        self.optimizer = self.make_optimizer(self.offset.named_parameters(), 0.1)
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.sgd = torch.optim.SGD([self.gain], lr=1e-3, momentum=0.5)
        self.noise, self.seen = torch.Generator().manual_seed(0), 0

    def prepare(self, experience):
        self.seen += len(experience.samples)
        self.history = [*getattr(self, "history", ()), torch.rand((), generator=self.noise)]
        targets = {
            "ref": self.reference.score(experience.samples),
            "goal": experience.column("goal"),
            "shift": sum(self.history) / 10,
        }
        return targets, {"seen": self.seen}

    def loss(self, policy, batch, targets):
        ratios = batch.sum(policy.logprobs(batch)[0] - targets["ref"])
        goals = self.offset(targets["goal"][:, None])[:, 0] + targets["shift"]
        errors = (self.gain * ratios - goals).abs()
        return errors**self.config.power, {"error": errors, "mean_error": errors.mean()}

    def after_step(self, step):
        self.sgd.step()
        self.sgd.zero_grad()
        return {"own_norm": self.optimizer.step()["grad_norm"], "gain": self.gain.detach()}


class Odds(Objective):
    """Not linear in a pair's log-probs. It runs the model twice, and returns a mean."""

    data = "preferences"
    average_over = "rows"

    def prepare(self, experience):
        return {"weight": torch.arange(len(experience.rows)) + 1.0}

    def loss(self, policy, batch, targets):
        chosen = batch.mean(policy.logprobs(batch)[0])[::2]
        rejected = batch.mean(policy.logprobs(batch)[0])[1::2]
        return (targets["weight"] * (rejected - chosen).exp()).mean()

    @staticmethod
    def written_out(logprobs):
        means = torch.stack([x.mean() for x in logprobs])
        return ((torch.arange(len(means) // 2) + 1) * (means[1::2] - means[::2]).exp()).mean()


class Focal(Objective):
    """A term for each token, from the logits, with no `prepare`."""

    average_over = "tokens"

    def loss(self, policy, batch, targets):
        logprobs = -torch.nn.functional.cross_entropy(
            policy.chosen_logits(batch), batch.tokens, reduction="none"
        )
        return -(1 - logprobs.exp()) * logprobs

    @staticmethod
    def written_out(logprobs):
        return -((1 - torch.cat(logprobs).exp()) * torch.cat(logprobs)).mean()


class Sharpen(Objective):
    """Samples groups, needs no reward, and is not linear in a group's log-probs."""

    data = "prompts"
    average_over = "rows"
    needs_rewards = False

    def prepare(self, experience):
        groups = len(experience.rows)
        return {
            "answer": torch.tensor(list(map(float, experience.column("answer")))),
            "one": torch.ones(groups),
        }

    def loss(self, policy, batch, targets):
        logprobs, _ = policy.logprobs(batch)
        ratios = batch.sum(logprobs - targets.get("old_logprobs", logprobs.detach()))
        scores = (ratios + batch.mean(logprobs) * (1 + targets["answer"])).view(
            len(targets["one"]), -1
        )
        return -scores.logsumexp(1)
