"""A CPU stand-in for the two functions of flash-linear-attention 0.6.2 that we call.

It has their signatures, makes their demands, and shares their weakness: a decay is the difference
of two running sums of g, in float32.
"""

from itertools import pairwise
from types import ModuleType

import torch

CHUNK = 64


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
    chunk_indices=None,
    cp_context=None,
    return_intermediate_states=False,
    disable_recompute=False,
    use_graph=False,
    max_num_seqs=None,
    **kwargs,
):
    assert not any((use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, kwargs))
    assert not any((cp_context, return_intermediate_states, use_graph, max_num_seqs))
    assert beta.shape == v.shape[:3]
    assert k.shape[3] <= 256
    if chunk_indices is not None:
        starts = cu_seqlens[chunk_indices[:, 0]] + CHUNK * chunk_indices[:, 1]
        bounds = pairwise(cu_seqlens.tolist())
        assert starts.tolist() == [at for pair in bounds for at in range(*pair, CHUNK)]
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.float().square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        q, k = q.to(v.dtype), k.to(v.dtype)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    out, states = _packed(q, k, v, g, beta, scale, initial_state, cu_seqlens, cu_seqlens_cpu)
    return out, states if output_final_state else None


def chunk_simple_gla(
    q,
    k,
    v,
    g=None,
    g_gamma=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    state_v_first=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
    **kwargs,
):
    assert not any((g_gamma, state_v_first, kwargs))
    assert k.shape[3] % 2 == v.shape[3] % 2 == 0
    out, states = _packed(q, k, v, g, None, scale, initial_state, cu_seqlens, cu_seqlens_cpu)
    return out, states if output_final_state else None


def _packed(q, k, v, g, beta, scale, initial, bounds, host_bounds):
    assert q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape
    assert q.dtype == k.dtype == v.dtype
    assert (len(q), q.element_size(), initial.dtype) == (1, 2, torch.float32)
    assert initial.shape == (len(bounds) - 1, *k.shape[2:], v.shape[3])
    assert bounds.tolist() == host_bounds.tolist()  # Without them, it waits for the device.
    assert (bounds[0], bounds[-1]) == (0, q.shape[1])
    dtype, (q, k, v) = q.dtype, (x[0].float() for x in (q, k, v))
    q = q * (k.shape[2] ** -0.5 if scale is None else scale)
    outs, states = [], []
    for state, (start, end) in zip(initial, pairwise(bounds.tolist()), strict=True):
        sums = [x.cumsum(0) for x in g[0, start:end].float().split(CHUNK)]
        decays = torch.cat([x.diff(dim=0, prepend=torch.zeros_like(x[:1])) for x in sums]).exp()
        for t, decay in enumerate(decays, start):
            state, written = state * decay[:, None, None], v[t]
            if beta is not None:
                written = beta[0, t, :, None] * (written - (k[t, :, :, None] * state).sum(1))
            state = state + k[t, :, :, None] * written[:, None]
            outs.append((q[t, :, :, None] * state).sum(1))
        states.append(state)
    return torch.stack(outs)[None].to(dtype), torch.stack(states)


def modules(version="0.6.2"):
    """The package's modules, by their names in `sys.modules`."""
    contents = {
        "fla": {"__version__": version},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": chunk_gated_delta_rule},
        "fla.ops.simple_gla": {"chunk_simple_gla": chunk_simple_gla},
    }
    found = {name: ModuleType(name) for name in contents}
    for name, module in found.items():
        vars(module).update(contents[name])
    return found
