"""The recurrences through flash-linear-attention, with one call for each level of the tree.

A level's runs are that library's packed sequences, and their initial states are their parents'
final ones. The backward pass makes each call again, so nothing of the library's is kept between
the passes.
"""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor

from rl_engine.ops.delta_rule.call import Gradients, Operands, Settings
from rl_engine.ops.delta_rule.stages import Cut, Stage
from rl_engine.ops.delta_rule.sweep import Sweep, add_rows
from rl_engine.ops.upload import upload

CHUNK = 64  # the library's
STATE_ELEMENTS = 1 << 26  # the most in one call
# The library subtracts running sums of g. That is NaN after -inf, and loses the weak decays that
# follow a very strong one. A decay of exp(-30) already leaves nothing that 16 bits could show.
LOWEST_G = -30.0


def _cut(x: Operands) -> Cut:
    state = x.v.shape[1] * x.k.shape[2] * x.v.shape[2]
    return Cut(2**62, max(1, STATE_ELEMENTS // state), one_wave=True)


class _Level:
    def __init__(self, x: Operands, settings: Settings, stage: Stage) -> None:
        self.x, self.settings, self.stage = x, settings, stage

    def forward(self, imported: Tensor, out: Tensor | None) -> Tensor:
        with torch.no_grad():
            result, ends = self._call(*self._inputs(imported))
        if out is not None:
            out.index_copy_(0, self.stage.rows, result[0])
        return ends

    def backward(self, imported: Tensor, d_out: Tensor, d_states: Tensor, into: Gradients) -> None:
        stage, inputs = self.stage, [x.requires_grad_() for x in self._inputs(imported)]
        upstream = d_out.index_select(0, stage.rows)[None], d_states[len(imported) :]
        # Inside a custom op, as under torch.compile, autograd's dispatch is switched off.
        autograd = torch._C.DispatchKey.AutogradFunctionality
        with torch._C._SetExcludeDispatchKeyGuard(autograd, False), torch.enable_grad():
            d_starts, *found = torch.autograd.grad(self._call(*inputs), inputs, upstream)
        add_rows(d_states, stage.sources, d_starts, stage.waves[0].forks)
        for target, gradient in zip(into, found, strict=False):
            if target is not None:
                target.index_copy_(0, stage.rows, gradient[0])

    def _inputs(self, imported: Tensor) -> list[Tensor]:
        """The initial states, and then q, k, v, g and any beta as a batch of one."""
        rows = [x.detach().index_select(0, self.stage.rows) for x in self.x[:5] if x is not None]
        return [imported.index_select(0, self.stage.sources), *(x[None] for x in rows)]

    def _call(
        self, starts: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        g = g.float().clamp(min=LOWEST_G)
        shared = {
            "scale": self.settings.scale,
            "initial_state": starts,
            "output_final_state": True,
            "cu_seqlens": self.stage.bounds,
            "cu_seqlens_cpu": self.stage.host_bounds,
        }
        if beta is None:
            group = v.shape[2] // k.shape[2]  # This function has no grouped heads.
            q, k = (x[:, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (q, k))
            return chunk_simple_gla(q, k, v, g, **shared)
        # The library would upload this table in a way that waits for the device.
        counts = [-(-length // CHUNK) for length in self.stage.lengths]
        chunks = [(i, chunk) for i, count in enumerate(counts) for chunk in range(count)]
        return chunk_gated_delta_rule(
            q,
            k,
            v,
            g,
            beta.float(),
            use_qk_l2norm_in_kernel=self.settings.normalize,
            chunk_indices=upload(torch.tensor(chunks, device="cpu"), v.device),
            **shared,
        )


_SWEEP = Sweep(_cut, _Level)
forward, backward = _SWEEP.forward, _SWEEP.backward
