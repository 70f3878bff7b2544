"""Any env as one whose tensors are on the GPU."""

import torch

from rl_engine import envs
from rl_engine.nested import apply, leaves


class OnDevice:
    """Like a GPU simulator, it takes actions only on its device, and reuses its output tensors."""

    def __init__(self, source, num_envs=2):
        self._env = env = envs.make(source, envs.EnvConfig(num_envs=num_envs))
        self.num_envs, self.device = num_envs, torch.device("cuda")
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._outputs = {}
        if source.startswith("BitFlip"):
            self.compute_reward = _reached

    def reset(self, seed=None):
        return self._uploaded(self._env.reset(seed))

    def step(self, actions):
        assert all(x.is_cuda for x in leaves(actions))
        return self._uploaded(self._env.step(apply(lambda x: x.cpu(), actions)))

    def state_dict(self):
        return self._env.state_dict()

    def load_state_dict(self, state):
        return self._uploaded(self._env.load_state_dict(state))

    def close(self):
        self._env.close()

    def _uploaded(self, step):
        fields = {name: x for name, x in step._asdict().items() if x is not None}
        for name, value in fields.items():
            if name in self._outputs:
                apply(lambda output, x: output.copy_(x), self._outputs[name], value)
            else:
                self._outputs[name] = apply(lambda x: x.cuda(), value)
        return step._replace(**{name: self._outputs[name] for name in fields})


def _reached(achieved, desired, info):
    assert achieved.is_cuda
    return (achieved == desired).all(-1).float() - 1
