"""How the Triton attention kernels divide their work: tile sizes, and lists of tiles."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from rl_engine.ops import triton as our_triton
from rl_engine.ops.tree_attention.tree import Heads, SegmentTree
from rl_engine.ops.triton import ceil_div


class Tiling(NamedTuple):
    tile: int  # rows that a program owns: queries, or keys in "d_kv"
    block: int  # rows of the other kind that it visits at a time
    warps: int
    stages: int


KERNELS = ("forward", "d_q", "d_kv", "decode")

# (family, bytes an element, largest head size) -> a Tiling for each of KERNELS. The "cuda" rows
# fit the 99 KB of shared memory of the smaller chips, and the "hip" rows 64 KB. Only fp32 heads
# over 128 spill registers on NVIDIA, in backward, even with the smallest tiles. The rows for 192
# are for keys of up to 256 with values of up to 128, as in latent attention.
TILINGS = {
    ("hopper", 2, 64): ((128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3), (16, 64, 4, 3)),
    ("hopper", 2, 128): ((128, 128, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3), (16, 64, 4, 3)),
    ("hopper", 2, 192): ((128, 64, 8, 3), (128, 32, 8, 2), (64, 16, 8, 2), (16, 32, 4, 3)),
    ("hopper", 2, 256): ((128, 32, 8, 3), (128, 32, 8, 2), (32, 32, 8, 2), (16, 32, 4, 3)),
    ("hopper", 4, 64): ((64, 32, 4, 2), (64, 32, 4, 2), (32, 16, 4, 2), (16, 32, 4, 2)),
    ("hopper", 4, 128): ((16, 32, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2), (16, 32, 4, 2)),
    ("hopper", 4, 256): ((16, 16, 8, 1),) * 4,
    ("cuda", 2, 64): ((128, 64, 8, 3), (128, 32, 8, 3), (64, 32, 4, 3), (16, 64, 4, 3)),
    ("cuda", 2, 128): ((128, 64, 8, 2), (128, 32, 8, 2), (64, 16, 4, 2), (16, 64, 4, 3)),
    ("cuda", 2, 192): ((128, 32, 8, 2), (64, 32, 8, 2), (64, 16, 8, 2), (16, 32, 4, 3)),
    ("cuda", 2, 256): ((32, 32, 4, 2), (32, 32, 8, 2), (32, 32, 8, 2), (16, 32, 4, 3)),
    ("cuda", 4, 64): ((32, 32, 4, 2), (32, 32, 4, 2), (32, 16, 4, 2), (16, 32, 4, 2)),
    ("cuda", 4, 128): ((16, 32, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2), (16, 16, 8, 2)),
    ("cuda", 4, 256): ((16, 16, 8, 1),) * 4,
    ("hip", 2, 64): ((128, 64, 4, 2), (128, 32, 4, 2), (64, 32, 4, 1), (16, 64, 4, 2)),
    ("hip", 2, 128): ((128, 32, 4, 2), (64, 32, 4, 2), (64, 32, 4, 1), (16, 64, 4, 2)),
    ("hip", 2, 192): ((64, 32, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1), (16, 32, 4, 1)),
    ("hip", 2, 256): ((64, 32, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1), (16, 32, 4, 1)),
    ("hip", 4, 64): ((64, 32, 4, 1), (64, 32, 4, 1), (64, 16, 4, 1), (16, 32, 4, 1)),
    ("hip", 4, 128): ((64, 16, 4, 1), (64, 16, 4, 1), (32, 16, 4, 1), (16, 32, 4, 1)),
    ("hip", 4, 256): ((16, 16, 4, 1),) * 4,
}
# 16-bit heads of 257 to 512 elements, which only "decode" takes.
WIDE_TILINGS = {"hopper": (16, 32, 8, 2), "cuda": (16, 16, 8, 2), "hip": (16, 16, 4, 1)}
CACHE_BYTES = 24 << 20  # of keys and values that running programs can share through the L2 cache
DECODE_PROGRAMS = 4  # to a processor, before decoding stops splitting the keys
MAX_SPLITS = 32
# (bytes an element, largest head size) -> the (row, query head) pairs that read shared keys as one.
TEAM_TILES = {(2, 64): 64, (2, 128): 64, (2, 192): 32, (2, 256): 32, (2, 512): 32}
TEAM_TILES |= {(4, 64): 32, (4, 128): 16, (4, 256): 16}
MAX_TEAM = 16  # rows


def options(kernel: str, heads: Heads) -> dict[str, int]:
    """The compile-time options of one of KERNELS."""
    q = heads.q
    dim, v_dim = _padded(q.shape[2]), _padded(heads.v.shape[2])
    size = q.element_size(), max(dim, v_dim, 64)
    if size == (2, 256) and v_dim <= 128:
        size = 2, 192
    family = our_triton.chip(q.device).family
    if size[1] > 256:
        tile, block, warps, stages = WIDE_TILINGS[family]
    else:
        tile, block, warps, stages = Tiling(*TILINGS[(family, *size)][KERNELS.index(kernel)])
    found = {"TILE": tile, "BLOCK": block, "DIM": dim, "V_DIM": v_dim}
    found |= {"num_warps": warps, "num_stages": stages}
    if kernel == "decode":  # A team's taller tile must not take more registers than a row's leaves.
        found |= {"TEAM_TILE": TEAM_TILES[size], "TEAM_BLOCK": max(block // 2, 16)}
    return found


def _padded(head_size: int) -> int:
    return max(1 << (head_size - 1).bit_length(), 32)


class Node(NamedTuple):
    """A row of the kernels' table of segments. The table is in depth-first order, so a segment's
    descendants come right after it."""

    start: int
    length: int
    position: int
    parent: int
    depth: int  # segments on its path, itself included
    size: int  # segments in its subtree, itself included


class _Layout(NamedTuple):
    nodes: Tensor
    askers: Tensor  # for each node, the tokens of its subtree
    spread: float  # all (query, key) pairs, over those of the busiest key


@functools.lru_cache(maxsize=16)
def _lay_out(tree: SegmentTree) -> _Layout:
    segments = tree.segments
    sizes, tokens = [1] * len(segments), [s.end - s.start for s in segments]
    for i, segment in reversed(list(enumerate(segments))):
        if segment.parent >= 0:
            sizes[segment.parent] += sizes[i]
            tokens[segment.parent] += tokens[i]

    nodes, askers = [Node(0, 0, 0, 0, 0, 0)] * len(segments), [0] * len(segments)
    place, free, depth = {-1: -1}, {-1: 0}, {-1: 0}  # `free` is where the next child goes.
    for i, (start, end, parent, position) in enumerate(segments):
        place[i], free[i], depth[i] = free[parent], free[parent] + 1, depth[parent] + 1
        free[parent] += sizes[i]
        nodes[place[i]] = Node(start, end - start, position, place[parent], depth[i], sizes[i])
        askers[place[i]] = tokens[i]
    return _Layout(
        torch.tensor(nodes, dtype=torch.int32, device="cpu"),
        torch.tensor(askers, device="cpu"),
        sum(node.length * (node.position + node.length / 2) for node in nodes) / max(tokens),
    )


def _cut(lengths: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """The node and the first row of each tile."""
    counts = (lengths + tile - 1) // tile
    nodes = torch.repeat_interleave(counts)
    return nodes, (
        torch.arange(len(nodes), device="cpu") - (counts.cumsum(0) - counts)[nodes]
    ) * tile


def _heavy_first(nodes: Tensor, firsts: Tensor, work: Tensor) -> Tensor:
    """Orders tiles by their work, most first.

    It sorts only to within a factor of two, so that tiles that read the same rows stay together.
    """
    order = work.float().log2().floor().argsort(descending=True, stable=True)
    return torch.stack([nodes, firsts], 1)[order].int()


def query_tiles(tree: SegmentTree, tile: int, group: int, device: torch.device) -> list[Tensor]:
    """The table of nodes, and `[tiles, 2]`. A token has a row for each of its `group` heads."""

    def build() -> list[Tensor]:
        table = _lay_out(tree).nodes
        nodes, firsts = (x.flip(0) for x in _cut(table[:, 1].long() * group, tile))
        return [table, _heavy_first(nodes, firsts, table[nodes, 2] + (firsts + tile) / group)]

    return tree.cached(("triton queries", tile, group), device, build)


def key_tiles(tree: SegmentTree, tile: int, device: torch.device) -> list[Tensor]:
    """The table of nodes, and `[tiles, 2]`."""

    def build() -> list[Tensor]:
        table, askers, *_ = _lay_out(tree)
        nodes, firsts = _cut(table[:, 1].long(), tile)
        return [table, _heavy_first(nodes, firsts, askers[nodes] - firsts)]

    return tree.cached(("triton keys", tile), device, build)


def heads_abreast(tree: SegmentTree, heads: Heads) -> int:
    """How many key heads to work on side by side, so that a path's keys stay in the cache."""
    _, count, dim = heads.k.shape
    fit = CACHE_BYTES // (tree.longest_path * (dim + heads.v.shape[2]) * heads.k.element_size())
    return next(n for n in range(max(min(fit, count), 1), 0, -1) if count % n == 0)


def group_splits(tree: SegmentTree, tile: int, group: int, k: Tensor) -> int:
    """The number of programs that share a key tile's query heads, chosen so that the busiest tile
    takes no longer than a processor's share of the whole."""
    needed = our_triton.chip(k.device).processors * tile / (_lay_out(tree).spread * k.shape[1])
    return next(n for n in range(1, group + 1) if group % n == 0 and n >= min(needed, group))


def decode_splits(programs: int, keys: int, block: int, device: torch.device) -> int:
    """The number of programs that share a row's keys, from an upper bound on those keys."""
    wanted = DECODE_PROGRAMS * our_triton.chip(device).processors // programs
    return max(min(wanted, ceil_div(keys, 2 * block), MAX_SPLITS), 1)


def decode_shares(
    programs: int, team: int, splits: int, keys: int, block: int, device: torch.device
) -> int:
    """The most programs that divide the keys which a team of up to `team` rows has in common.

    Each leaves a partial result for every row, so there are no more than can be kept busy.
    """
    return min(decode_splits(ceil_div(programs, team), keys, block, device), team * splits)
