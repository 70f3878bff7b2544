"""Attention on a group of completions, beside SDPA on the whole sequences."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure import Row, close
from rl_engine import ops


def attention_row(
    device: str,
    dtype: torch.dtype,
    *,
    prompt: int,
    completions: int,
    length: int,
    heads: tuple[int, int],
    dim: int,
    shared: bool,
    target: float,
    v_dim: int | None = None,
) -> Row:
    """With `shared` we get the prompt once; without, the same whole sequences as the peer.

    With a smaller `v_dim` the peer gets values that are already padded, as its flash kernels need.
    """
    tokens, whole, v_dim = prompt + completions * length, prompt + length, v_dim or dim
    normal = partial(torch.randn, device=device, dtype=dtype)
    tree = [normal(tokens, h, dim) for h in heads] + [normal(tokens, h, v_dim) for h in heads[::-1]]
    own = prompt + torch.arange(completions * length).view(completions, length)
    index = torch.cat([torch.arange(prompt).expand(completions, -1), own], 1).to(device)
    *batch, d_batch = (x[index] for x in tree)
    d_batch[1:, :prompt] = 0  # so that the copies' gradients add up to the shared prompt's

    if shared:
        *packed, d_packed = tree
        offsets = torch.tensor([0, *range(prompt, tokens + 1, length)])
        parents = torch.tensor([-1] + [0] * completions)
        pairs = prompt**2 / 2 + completions * length * (prompt + length / 2)
    else:
        *packed, d_packed = (x.flatten(0, 1) for x in (*batch, d_batch))
        offsets, parents = torch.arange(completions + 1) * whole, None
        pairs = completions * whole**2 / 2
    packed = [x.detach().requires_grad_() for x in packed]
    *batch, d_batch = (
        torch.nn.functional.pad(x, (0, dim - x.shape[3])).transpose(1, 2).contiguous()
        for x in (*batch, d_batch)
    )
    batch = [x.requires_grad_() for x in batch]

    def ours() -> Sequence[Tensor]:
        return torch.autograd.grad(
            ops.attention(*packed, offsets, parents=parents), packed, d_packed
        )

    def sdpa() -> Sequence[Tensor]:
        out = torch.nn.functional.scaled_dot_product_attention(
            *batch, is_causal=True, enable_gqa=True
        )
        return torch.autograd.grad(out, batch, d_batch)

    def agree(got: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
        tolerance = 1e-4 if dtype == torch.float32 else 2e-2
        if theirs[0].ndim == 3:  # another of our own back ends
            return close(got, theirs, tolerance)
        rows = [x.transpose(1, 2).flatten(0, 1).float() for x in theirs]
        rows[2] = rows[2][..., :v_dim]
        if shared:
            rows = [
                x.new_zeros(tokens, *x.shape[1:]).index_add_(0, index.flatten(), x) for x in rows
            ]
        return close(got, rows, tolerance)

    peers = {"SDPA": sdpa}
    if device == "cuda" and dtype != torch.float32:  # The target names torch's second choice there.

        def flash() -> Sequence[Tensor]:
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return sdpa()

        peers = {"FlashAttention-2 (torch's)": flash, "SDPA's own choice": sdpa}

    # Two products forward and five backward, done here as one square product of as many FLOPs.
    side = round((pairs * heads[0] * (4 * dim + 3 * v_dim)) ** (1 / 3) / 64) * 64
    square, out = normal(2, side, side)
    sizes = f"D {dim}" if v_dim == dim else f"D {dim}, Dv {v_dim}"
    return Row(
        f"attention with backward, a prompt of {prompt} and {completions} x {length} tokens, "
        f"{heads[0]} heads over {heads[1]}, {sizes}, {'shared' if shared else 'not shared'}",
        ours,
        peers,
        ("its FLOPs", lambda: torch.mm(square, square, out=out)),
        {next(iter(peers)): target} if target else {},
        agree=agree,
    )
