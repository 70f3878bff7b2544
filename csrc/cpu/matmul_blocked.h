// The product of large matrices, which the multiply-adds bound.
//
// A task is a block of c. For each block of k, it packs its columns of b into panels that stay in
// L2, converting them on the way, and passes strips of a's rows over those. A strip is read where
// it lies if it can be. Tasks share nothing, so no thread waits for another. The blocks of k depend
// on k alone, so each element is summed in one order whatever the threads.
#pragma once

#include <array>

#include "cpu/matmul_operands.h"
#include "cpu/threads.h"

namespace rl::RL_ISA::blocked {

#if defined(RL_AVX512) || defined(RL_NEON)
constexpr int kStrip = 8, kPanelVecs = 3;                 // a tile: 24 of 32 registers
constexpr int64_t kDepth = 384, kBlockWords = 112 << 10;  // under half of an L2 of 1 MiB
#else
constexpr int kStrip = 6, kPanelVecs = 2;                // 12 of 16
constexpr int64_t kDepth = 256, kBlockWords = 56 << 10;  // under half of 512 KiB
#endif
constexpr int kPanel = kPanelVecs * kLanes;
constexpr int64_t kGroup = 48;  // rows of a that are copied at once: whole strips and cache lines
constexpr int64_t kMostBufferedRows = 1024;

struct Tile {
  Matrix<const float> strip;
  const float* panel;  // [depth, kPanel]
  float* c;
  int64_t c_pitch, columns, depth;
  float alpha;
  bool add;
  // Memory that will be needed soon. Each step asks for it, and moves on by ahead_step.
  uintptr_t ahead;
  int64_t ahead_step;
};

template <bool Pairs, int Rows, int Vecs>
void multiply_tile(const Tile& t) {
  Vec sums[Rows][Vecs] = {};
  const float *a = t.strip.data, *b = t.panel;
  const int64_t across = t.strip.row_stride, along = t.strip.column_stride;
  const int64_t ahead_step = t.ahead_step;
  uintptr_t ahead = t.ahead;
  // Unrolled, GCC runs out of registers.
#pragma GCC unroll 1
  for (const float* end = b + t.depth * kPanel; b != end; a += along, b += kPanel) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    ahead += ahead_step;
    Vec row[Vecs];
    for (int v = 0; v < Vecs; ++v) row[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec word = broadcast_word(a + r * across);
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) sums[r][v] = multiply_add<Pairs>(word, row[v], sums[r][v]);
    }
  }

  float* const c = t.c;
  const int64_t pitch = t.c_pitch, columns = t.columns;
  const Vec alpha = splat(t.alpha);
  const bool add = t.add;
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vecs; ++v) {
      float* to = c + r * pitch + v * kLanes;
      const int64_t n = v < Vecs - 1 ? kLanes : columns - v * kLanes;
      store(to, add ? fma(alpha, sums[r][v], load(to, n)) : alpha * sums[r][v], n);
    }
  }
}

template <bool Pairs, int... I>
constexpr auto tile_table(std::integer_sequence<int, I...>) {
  return std::array{multiply_tile<Pairs, I / kPanelVecs + 1, I % kPanelVecs + 1>...};
}

template <bool Pairs>
constexpr auto kTiles = tile_table<Pairs>(std::make_integer_sequence<int, kStrip * kPanelVecs>{});

struct Span {
  int64_t first, count;
};

// Packs lines that lie across. `fetch(line, word)` gives a word of kLanes lines.
template <int Width, class Fetch>
RL_INLINE void pack_across(Span lines, Span words, float* to, Fetch fetch) {
  for (int64_t w = 0; w < words.count; ++w) {
    for (int64_t j = 0; j < lines.count; j += Width) {
      for (int v = 0; v < Width && j + v < lines.count; v += kLanes) {
        store(to + j * words.count + w * Width + v, fetch(lines.first + j + v, words.first + w));
      }
    }
  }
}

// Copies some words of some lines to panels [lines / Width][words][Width], filled out with zeros to
// whole vectors. Lines that do not lie across may need `spare`, which holds kLanes of them.
template <int Width>
void pack(const Lines from, Span lines, Span words, float* to, float* spare) {
  if (from.lies_across()) {
    const int64_t end = lines.first + lines.count, pitch = from.x.column_stride;
    const auto* floats = static_cast<const float*>(from.x.data);
    const auto* halves = static_cast<const uint16_t*>(from.x.data);
    const auto bfloat16s = [&](int64_t line, int64_t k) {
      return widen(load_halves(halves + line + k * pitch));
    };
    // The usual cases get loops that test nothing.
    const bool whole = lines.count % kLanes == 0 && !from.rounds();
    if (whole && from.x.dtype == DType::kFloat32) {
      pack_across<Width>(lines, words, to,
                         [&](int64_t i, int64_t w) { return load(floats + i + w * pitch); });
    } else if (whole && from.x.dtype == DType::kBFloat16 && !from.pairs) {
      pack_across<Width>(lines, words, to,
                         [&](int64_t i, int64_t w) { return (Vec)(bfloat16s(i, w) << 16); });
    } else if (kMayPair && whole && from.pairs) {
      pack_across<Width>(lines, words, to, [&](int64_t i, int64_t w) {
        const Bits high = 2 * w + 1 < from.k ? bfloat16s(i, 2 * w + 1) : Bits{};
        return (Vec)(bfloat16s(i, 2 * w) | high << 16);
      });
    } else {
      pack_across<Width>(lines, words, to,
                         [&](int64_t i, int64_t w) { return from.read_across(i, w, end - i); });
    }
    return;
  }
  for (int64_t j = 0; j < lines.count; j += kLanes) {
    const int64_t n = std::min<int64_t>(kLanes, lines.count - j);
    const bool in_place = from.in_place() && n == kLanes;
    if (!in_place) {
      for (int64_t r = 0; r < n; ++r) {
        from.read_along(lines.first + j + r, words.first, words.count, spare + r * words.count);
      }
      std::fill(spare + n * words.count, spare + kLanes * words.count, 0.0f);
    }
    const float* source = in_place ? from.at(lines.first + j, words.first) : spare;
    const int64_t pitch = in_place ? from.pitch() : words.count;
    float* const panel = to + j / Width * words.count * Width + j % Width;
    int64_t w = 0;
    for (; w + kLanes <= words.count; w += kLanes) {
      Vec square[kLanes];
      for (int r = 0; r < kLanes; ++r) square[r] = load(source + r * pitch + w);
      transpose(square);
      for (int r = 0; r < kLanes; ++r) store(panel + (w + r) * Width, square[r]);
    }
    for (; w < words.count; ++w) {
      for (int r = 0; r < kLanes; ++r) panel[w * Width + r] = source[r * pitch + w];
    }
  }
}

// Hands the cache lines of a block of an operand to the tiles that run before it is needed.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Lines& from, Span lines, Span words) {
    if (lines.count <= 0 || words.count <= 0) return;
    const int64_t bytes = element_bytes(from.x.dtype), values = words.count * (from.pairs ? 2 : 1);
    const bool across = from.lies_across();
    if (!across && from.x.column_stride != 1) return;
    start_ = reinterpret_cast<uintptr_t>(from.address(lines.first, words.first));
    const int64_t runs = across ? values : lines.count;
    const int64_t pitch = (across ? from.x.column_stride : from.x.row_stride) * bytes;
    const int64_t cache_lines = ceil_div(start_ % 64 + (across ? lines.count : values) * bytes, 64);
    // A tile follows one stride, so it goes along the block's longer side.
    if (runs > cache_lines) {
      length_ = runs, step_ = pitch, left_ = cache_lines, jump_ = 64;
    } else {
      length_ = cache_lines, step_ = 64, left_ = runs, jump_ = pitch;
    }
  }

  // Gives the tile its share, if any is left.
  bool assign(Tile& tile) {
    if (left_ == 0) return false;
    const int64_t count = tile.depth;
    tile.ahead = start_ + done_ * step_;
    tile.ahead_step = step_ == 64 && count > length_ ? ceil_div(64 * length_, count) : step_;
    done_ += count;
    if (done_ >= length_) done_ = 0, start_ += jump_, --left_;
    return true;
  }

 private:
  uintptr_t start_ = 0;
  int64_t length_ = 0, step_ = 0, left_ = 0, jump_ = 0, done_ = 0;
};

struct Plan {
  Lines a, b;
  int64_t depth;  // of a block of k, in words
  bool buffered;  // whether the sums are kept apart from c until they are whole
};

inline void multiply_block(const Matmul& x, const Plan& plan, Span rows, Span columns) {
  const Lines &a = plan.a, &b = plan.b;
  const int64_t width = round_up(columns.count, kPanel), room = round_up(plan.depth, 16) + 16;
  float* const panels = scratch((width + kGroup) * room + (plan.buffered ? rows.count * width : 0));
  float* const group = panels + width * room;
  const Matrix<float> sums =
      plan.buffered ? Matrix<float>{group + kGroup * room, width, 1}
                    : Matrix<float>{static_cast<float*>(x.c.data), x.c.row_stride, 1}.from(
                          rows.first, columns.first);
  const auto& tiles = a.pairs ? kTiles<kMayPair> : kTiles<false>;

  for (int64_t w = 0; w < a.words(); w += plan.depth) {
    const Span words{w, std::min(plan.depth, a.words() - w)};
    pack<kPanel>(b, columns, words, panels, group);
    Tile tile{};
    tile.c_pitch = sums.row_stride, tile.depth = words.count;
    tile.alpha = plan.buffered ? 1 : x.alpha, tile.add = w > 0 || (x.add && !plan.buffered);

    for (int64_t g = 0; g < rows.count; g += kGroup) {
      const Span own{rows.first + g, std::min(kGroup, rows.count - g)};
      Matrix<const float> strips{group, room, 1};
      if (a.in_place()) {
        strips = {a.at(own.first, w), a.pitch(), 1};
      } else if (a.lies_across()) {
        pack<kGroup>(a, own, words, group, nullptr);
        strips = {group, 1, kGroup};
      } else {
        for (int64_t r = 0; r < own.count; ++r) {
          a.read_along(own.first + r, w, words.count, group + r * room);
        }
      }
      Prefetcher next(a, {own.first + kGroup, std::min(kGroup, rows.count - g - kGroup)}, words);
      for (int64_t i = 0; i < own.count; i += kStrip) {
        const int64_t height = std::min<int64_t>(kStrip, own.count - i);
        tile.strip = strips.from(i, 0);
        for (int64_t j = 0; j < columns.count; j += kPanel) {
          tile.panel = panels + j * words.count, tile.c = &sums.at(g + i, j);
          tile.columns = std::min<int64_t>(kPanel, columns.count - j);
          if (!next.assign(tile))
            tile.ahead = reinterpret_cast<uintptr_t>(panels), tile.ahead_step = 0;
          for (int64_t r = 0; r < height; ++r)
            prefetch_result(tile.c + r * tile.c_pitch, 4 * tile.columns);
          tiles[(height - 1) * kPanelVecs + (tile.columns - 1) / kLanes](tile);
        }
      }
      for (int64_t r = 0; plan.buffered && w + words.count == a.words() && r < own.count; ++r) {
        finish(x, own.first + r, columns.first, columns.count, &sums.at(g + r, 0), nullptr);
      }
    }
  }
}

// Tasks are whole strips, and whole vectors too where a is packed by those.
inline int64_t row_unit(const Plan& plan) { return plan.a.lies_across() ? kGroup : kStrip; }

struct Grid {
  int64_t down, across;
};

// Divides c into tasks. Large ones read and pack each operand fewer times, and small ones let a
// thread that shares its core take less of the work.
inline Grid choose_grid(const Matmul& x, const Plan& plan, int64_t threads) {
  const int64_t units = ceil_div(x.m, row_unit(plan)), panels = ceil_div(x.n, kPanel);
  const int64_t least_down = plan.buffered ? ceil_div(x.m, kMostBufferedRows) : 1;
  const int64_t least_across = ceil_div(panels, kBlockWords / (plan.depth * kPanel));
  if (threads == 1) return {least_down, least_across};
  // What reading an element costs, in multiply-adds.
  const double a_cost = plan.a.in_place() ? 2 : 8, b_cost = 12;
  Grid best{};
  double least = std::numeric_limits<double>::infinity();
  for (int64_t across = least_across; across <= std::min(panels, least_across + 4 * threads);
       ++across) {
    for (int64_t rounds = 1; rounds <= 16; ++rounds) {
      const int64_t down = std::clamp(rounds * threads / across, least_down, units);
      const double rows = ceil_div(units, down) * row_unit(plan);
      const double columns = ceil_div(panels, across) * kPanel;
      const double task = rows * columns + a_cost * rows + b_cost * columns;
      const double time = task * (ceil_div(down * across, threads) + 0.25);
      if (time < least) least = time, best = {down, across};
    }
  }
  return best;
}

// Part i of `size` elements that are divided in whole units.
inline Span part(int64_t size, int64_t unit, int64_t i, int64_t parts) {
  const int64_t units = ceil_div(size, unit), first = i * units / parts * unit;
  return {first, std::min((i + 1) * units / parts * unit, size) - first};
}

inline void multiply(const Matmul& x, const Context& context) {
  Plan plan{{x.a, x}, {x.b.transposed(), x}, 0, false};
  const int64_t words = plan.a.words();
  plan.depth = round_up(ceil_div(words, ceil_div(words, kDepth)), 16);
  plan.buffered = x.c.dtype != DType::kFloat32 || x.c.column_stride != 1;
  const int64_t threads = useful_threads(context, x.m * x.n * x.k);
  const Grid grid = choose_grid(x, plan, threads);
  Context fewer = context;
  fewer.threads = threads;
  parallel_uneven(fewer, grid.down * grid.across, [&](int64_t task) {
    multiply_block(x, plan, part(x.m, row_unit(plan), task / grid.across, grid.down),
                   part(x.n, kPanel, task % grid.across, grid.across));
  });
}

}  // namespace rl::RL_ISA::blocked
