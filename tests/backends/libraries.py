"""Dense CPU stand-ins for the GPU attention kernels of flash-attn and of torch.

They follow the libraries' documents and sources: what they demand, how they lay out results, and
where they round. They sit beneath flash-attn's real Python and torch's real operator schemas.
"""

import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tarfile
from itertools import pairwise
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch.nn.functional import pad

VERSION = "2.8.3"
SHA256 = "1e71dd64a9e0280e0447b8a0c2541bad4bf6ac65bdeaa2f90e51a9e57de0370d"
FOLDER = Path(__file__).parents[2] / "build" / "flash-attn"


def _scores(q, k, mask):
    """`[Hq, m, n]` with -inf where hidden, and their slope. Windows align bottom-right."""
    scale, causal, left, right, softcap = mask
    scores, slope = scale * q @ k.mT, scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
        slope = scale * (1 - (scores / softcap) ** 2)
    m, n = scores.shape[1:]
    ahead = torch.arange(n) - (torch.arange(m)[:, None] + n - m)
    right = 0 if causal else right
    hidden = (ahead > right) & (right >= 0) | (-ahead > left) & (left >= 0)
    return scores.masked_fill(hidden, -torch.inf), slope


def _by_head(heads, *tensors):
    return [x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in tensors]


def attend(q, k, v, mask):
    """One sequence. A row that sees nothing gets 0, and a log-sum-exp of +inf."""
    dtype, (q, k, v) = q.dtype, _by_head(q.shape[1], q, k, v)
    scores, _ = _scores(q, k, mask)
    terms = (scores - pad(scores, (0, 1), value=-1e30).amax(2, keepdim=True)).exp()
    out = terms.to(dtype).float() @ v / terms.sum(2, keepdim=True).clamp(min=1)
    log_sum = scores.logsumexp(2)
    return out.transpose(0, 1).to(dtype), log_sum.where(log_sum != -torch.inf, torch.inf)


def differentiate(d_out, q, k, v, out, log_sum, mask):
    """Trusts `out` and `log_sum`, and rounds each query head's d_k and d_v before their sum."""
    dtype, kv_heads = q.dtype, k.shape[1]
    d_out, q, k, v, out = _by_head(q.shape[1], d_out, q, k, v, out)
    scores, slope = _scores(q, k, mask)
    weights = (scores - log_sum[..., None]).exp()
    d_scores = slope * weights * (d_out @ v.mT - (d_out * out).sum(2, keepdim=True))
    weights, d_scores = weights.to(dtype).float(), d_scores.to(dtype).float()
    d_q, d_k, d_v = (
        x.transpose(0, 1).to(dtype) for x in (d_scores @ k, d_scores.mT @ q, weights.mT @ d_out)
    )
    return d_q, *(x.unflatten(1, (kv_heads, -1)).sum(2) for x in (d_k, d_v))


def _demand_aligned(*tensors):
    for x in tensors:
        assert x.dtype == tensors[0].dtype
        assert x.stride(-1) == 1
        assert x.data_ptr() % 16 == 0
        assert all(n * x.element_size() % 16 == 0 for n in (x.shape[-1], *x.stride()[:-1]))


def _sequences(q, k, cu_q, cu_k, max_q, max_k):
    assert q.element_size() == 2
    assert q.shape[2] <= 256
    assert len(cu_q) == len(cu_k) > 1
    for x, bounds, longest in ((q, cu_q, max_q), (k, cu_k, max_k)):
        assert (bounds.dtype, int(bounds[0]), int(bounds[-1])) == (torch.int32, 0, len(x))
        assert bounds.diff().max() <= longest
    return zip(*([slice(*run) for run in pairwise(x.tolist())] for x in (cu_q, cu_k)), strict=True)


def varlen_forward(q, k, v, sizes, mask):
    _demand_aligned(q, k, v)
    assert k.shape == v.shape
    parts = [attend(q[i], k[j], v[j], mask) for i, j in _sequences(q, k, *sizes)]
    out, log_sum = torch.cat([p[0] for p in parts]), torch.cat([p[1] for p in parts], 1)
    if sizes[2] == 1 and q.shape[1] > k.shape[1]:  # It decodes, with query heads as rows.
        log_sum = log_sum.unflatten(0, (k.shape[1], -1)).mT.reshape(log_sum.shape)
    return torch.empty_like(q).copy_(out), log_sum


def varlen_backward(d_out, q, k, v, out, log_sum, sizes, mask):
    _demand_aligned(d_out, q, k, v, out)
    assert (k.shape, q.shape, q.shape) == (v.shape, out.shape, d_out.shape)
    assert (log_sum.dtype, log_sum.shape) == (torch.float32, (q.shape[1], len(q)))
    assert log_sum.is_contiguous()
    parts = [
        differentiate(d_out[i], q[i], k[j], v[j], out[i], log_sum[:, i], mask)
        for i, j in _sequences(q, k, *sizes)
    ]
    gradients = zip((q, k, v), zip(*parts, strict=True), strict=True)
    return [torch.empty_like(x).copy_(torch.cat(rows)) for x, rows in gradients]


def _compiled_forward(q, k, v, _out, cu_q, cu_k, _used, _pad, _table, _alibi, max_q, max_k, *rest):
    dropout, scale, _zero, *mask, _return_softmax, _generator = rest
    assert dropout == 0
    results = varlen_forward(q, k, v, (cu_q, cu_k, max_q, max_k), (scale, *mask))
    return *results, torch.empty(0), torch.empty(2, dtype=torch.int64)


def _compiled_backward(d_out, q, k, v, out, log_sum, d_q, d_k, d_v, cu_q, cu_k, _alibi, *rest):
    max_q, max_k, dropout, scale, _zero, *mask, _deterministic, _generator, _state = rest
    assert dropout == 0
    sizes = cu_q, cu_k, max_q, max_k
    gradients = varlen_backward(d_out, q, k, v, out, log_sum, sizes, (scale, *mask))
    return *map(torch.Tensor.copy_, (d_q, d_k, d_v), gradients), torch.empty(0)


@functools.cache
def flash_attn_modules():
    """The released package's own interface module, over a stand-in for its compiled one."""
    archive = FOLDER / f"flash_attn-{VERSION}.tar.gz"
    if not archive.exists():
        download = "pip", "download", "--quiet", "--no-deps", "--no-build-isolation"
        folder = FOLDER / str(os.getpid())  # Another test process may be here too.
        subprocess.run(
            [sys.executable, "-m", *download, "--dest", folder, f"flash-attn=={VERSION}"],
            env=os.environ | {"FLASH_ATTENTION_SKIP_CUDA_BUILD": "TRUE"},
            check=True,
        )
        (folder / archive.name).replace(archive)
        folder.rmdir()
    assert hashlib.sha256(archive.read_bytes()).hexdigest() == SHA256
    with tarfile.open(archive) as files:
        source = files.extractfile(
            f"flash_attn-{VERSION}/flash_attn/flash_attn_interface.py"
        ).read()

    name = "flash_attn.flash_attn_interface"
    interface = importlib.util.module_from_spec(importlib.util.spec_from_loader(name, None))
    compiled = SimpleNamespace(varlen_fwd=_compiled_forward, varlen_bwd=_compiled_backward)
    custom_op = torch.library.custom_op

    def on_the_cpu(name, *args, **options):
        return custom_op(name, *args, **options | {"device_types": "cpu"})

    sys.modules["flash_attn_2_cuda"] = compiled
    with mock.patch("torch.library.custom_op", on_the_cpu):
        exec(compile(source, name, "exec"), vars(interface))
    del sys.modules["flash_attn_2_cuda"]
    package = ModuleType("flash_attn")
    vars(package).update(__version__=VERSION, flash_attn_interface=interface)
    return {"flash_attn": package, name: interface}


def _aten_mask(causal, scale, window_size_left=-1, window_size_right=-1):
    return scale, causal, window_size_left, window_size_right, 0.0


def _aten_flash(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    assert (dropout, debug) == (0, False)
    results = varlen_forward(q, k, v, (cu_q, cu_k, max_q, max_k), _aten_mask(causal, **options))
    return *results, *[torch.empty(0)] * 3


def _aten_flash_backward(d_out, q, k, v, out, log_sum, *rest, **options):
    *sizes, dropout, causal, _state, _unused = rest
    assert dropout == 0
    return tuple(
        varlen_backward(d_out, q, k, v, out, log_sum, sizes, _aten_mask(causal, **options))
    )


def _efficient_mask(q, k, kind, scale):
    assert q.shape[2] == k.shape[2]  # no grouped heads
    assert kind == 0 or (kind == 1 and q.shape[1] == k.shape[1])  # 1 aligns top-left
    return _aten_mask(kind == 1, scale)


def _log_sum_padding(q):
    return 0 if torch.version.hip else -q.shape[1] % 32


def _aten_efficient(q, k, v, *rest, scale):
    assert rest[:6] + rest[7:] == (None, None, None, None, None, 0, True)
    _demand_aligned(q, k, v)
    assert not torch.version.hip or k.shape[3] == v.shape[3] <= 256
    mask = _efficient_mask(q, k, rest[6], scale)
    parts = [attend(*sequence, mask) for sequence in zip(q, k, v, strict=True)]
    out, log_sum = map(torch.stack, zip(*parts, strict=True))
    log_sum = pad(log_sum, (0, _log_sum_padding(q)), value=torch.inf)
    return out.contiguous(), log_sum, torch.empty(0), torch.empty(0), q.shape[1], k.shape[1]


def _aten_efficient_backward(d_out, q, k, v, bias, out, cu_q, cu_k, _m, _n, log_sum, *rest, scale):
    dropout, _seed, _offset, kind, bias_trains = rest
    assert (bias, cu_q, cu_k, dropout, bias_trains) == (None, None, None, 0, False)
    _demand_aligned(d_out, q, k, v, out)
    assert out.is_contiguous()
    assert log_sum.is_contiguous()
    assert log_sum.shape == (len(q), q.shape[2], q.shape[1] + _log_sum_padding(q))
    assert (log_sum[..., q.shape[1] :] == torch.inf).all()
    sequences = zip(d_out, q, k, v, out, log_sum[..., : q.shape[1]], strict=True)
    parts = [differentiate(*x, _efficient_mask(q, k, kind, scale)) for x in sequences]
    return *(torch.stack(x).contiguous() for x in zip(*parts, strict=True)), torch.empty(0)


ATEN = {
    "_flash_attention_forward": _aten_flash,
    "_flash_attention_backward": _aten_flash_backward,
    "_efficient_attention_forward": _aten_efficient,
    "_efficient_attention_backward": _aten_efficient_backward,
}
