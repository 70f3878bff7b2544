// What attention's forward and backward kernels share.
//
// Each lane holds one (token, query head) pair of one key head. Scores are formed transposed, a key
// to a row, so a softmax never adds across lanes and keys and values are used as they lie.
#pragma once

#include <vector>

#include "cpu/convert.h"
#include "cpu/math.h"
#include "cpu/threads.h"
#include "cpu/tile.h"

namespace rl::RL_ISA {

constexpr int64_t kQueries = 192;  // lanes that share one copy of a block of keys
constexpr int64_t kKeys = 96;
// Rows a power of two apart would share cache sets.
constexpr int64_t kPitch = kQueries + 16;

// Pairs [first, first + count), numbered token * group + query head.
struct Lanes {
  int64_t kv_head, first, count;
  int64_t segment = 0;
};

// The keys [low, high) that each lane sees of the range being visited. Indices fit 32 bits: the
// bindings refuse more keys.
struct Sight {
  int32_t low[kQueries], high[kQueries];

  static RL_INLINE Ints of(const int32_t* bounds, int64_t lane) {
    Ints x;
    std::memcpy(&x, bounds + lane, sizeof x);
    return x;
  }

  RL_INLINE Ints sees(int64_t lane, int32_t key) const {
    return (of(low, lane) <= key) & (of(high, lane) > key);
  }
};

// The part of a block of keys that some lane of a panel sees, and whether all of them see it all.
struct Panel {
  int64_t lane, width, begin, end;
  bool open, blind = false;  // `blind`: some lane sees nothing

  Panel(const Sight& sight, int64_t lane, int64_t width, Span block)
      : lane(lane), width(width), begin(block.end), end(block.start) {
    int64_t all_from = 0, all_to = INT32_MAX;
    for (int64_t i = lane; i < lane + width; ++i) {
      const int64_t low = sight.low[i], high = sight.high[i];
      all_from = std::max(all_from, low), all_to = std::min(all_to, high);
      blind |= low >= high;
      if (low < high) begin = std::min(begin, low), end = std::max(end, high);
    }
    begin = std::max(begin, block.start), end = std::min(end, block.end);
    open = all_from <= begin && all_to >= end;
  }

  int64_t keys() const { return end - begin; }
};

// c [rows, columns] = a [rows, depth] @ b [depth, columns], or c += that.
inline void product(Matrix<const float> a, const float* b, int64_t b_pitch, float* c,
                    int64_t c_pitch, int64_t rows, int64_t columns, int64_t depth, bool add) {
  for (int64_t j = 0; j < columns; j += kTileColumns) {
    for (int64_t i = 0; i < rows; i += kTileRows) {
      multiply({a.from(i, 0), b + j, b_pitch, c + i * c_pitch + j, c_pitch, depth, add},
               std::min<int64_t>(kTileRows, rows - i),
               std::min<int64_t>(kTileColumns, columns - j));
    }
  }
}

// Hands out one thread's scratch memory in pieces.
class Workspace {
 public:
  explicit Workspace(int64_t floats) : next_(scratch(floats)) {}
  float* take(int64_t floats) { return std::exchange(next_, next_ + floats); }

 private:
  float* next_;
};

// The floats that a row of `x` takes in a buffer.
inline int64_t wide(const Heads& x) { return round_up(x.dim, kLanes); }

// The sink of a query head, in base 2.
inline float sink_of(const Sinks& sinks, int64_t head) {
  float logit;
  read(sinks.data, sinks.dtype, head, 1, 1, &logit);
  return (logit > Sinks::kMax ? Sinks::kMax : logit) * kLog2e;
}

// Sets a running softmax to what it is after this sink alone.
inline void start_from(float sink, float& peak, float& total) {
  peak = std::max(kLowest, sink), total = __builtin_exp2f(sink - peak);
}

// Moves one key head's rows between the tensors and fp32 buffers.
struct Mover {
  const Attention& in;
  const Lanes lanes;
  const int64_t group = in.group();

  // The lane's row in a contiguous [queries, q_heads] array.
  int64_t row(int64_t lane) const {
    const int64_t pair = lanes.first + lane;
    return pair / group * in.q_heads + lanes.kv_head * group + pair % group;
  }

  float sink(int64_t lane) const { return sink_of(in.sinks, row(lane) % in.q_heads); }

  void read_row(const Heads& x, int64_t token, int64_t head, float* to) const {
    read(x.data, in.dtype, x.offset(token, head), 1, x.dim, to);
    std::fill(to + x.dim, to + wide(x), 0.0f);
  }

  void read_queries(const Heads& x, float* to) const {
    for (int64_t i = 0; i < lanes.count; ++i) {
      read_row(x, row(i) / in.q_heads, row(i) % in.q_heads, to + i * wide(x));
    }
  }

  void read_keys(const Heads& x, Span block, float* to) const {
    for (int64_t j = block.start; j < block.end; ++j) {
      read_row(x, j, lanes.kv_head, to + (j - block.start) * wide(x));
    }
  }

  void to_lanes(const Heads& like, const float* rows, float* transposed) const {
    pack({rows, 1, wide(like)}, like.dim, lanes.count, transposed, kPitch);
  }

  void write_queries(const Heads& like, const float* transposed, float* rows, void* out) const {
    pack({transposed, 1, kPitch}, lanes.count, like.dim, rows, wide(like));
    for (int64_t i = 0; i < lanes.count; ++i) {
      write(rows + i * wide(like), like.dim, out, in.dtype, row(i) * like.dim);
    }
  }
};

// Turns a product of a query and a key into a score, in base 2.
struct Scoring {
  float gain2, squash;

  explicit Scoring(const Attention& in)
      : gain2((in.softcap && in.scale ? in.softcap : in.scale) * kLog2e),
        squash(in.softcap ? in.scale / in.softcap : 0) {}

  RL_INLINE Vec capped(Vec product) const { return squash ? tanh(product * squash) : product; }
};

// The softmax-weighted sum of the values, built up a range of keys at a time.
class Attender {
 public:
  Sight sight;

  Attender(const Attention& in, Lanes lanes) : in_(in), move_{in, lanes}, scoring_(in) {
    move_.read_queries(in.q, rows_);
    move_.to_lanes(in.q, rows_, q_);
    std::fill_n(out_, in.v.dim * kPitch, 0.0f);
    std::fill_n(peak_, kQueries, kLowest), std::fill_n(total_, kQueries, 0.0f);
    for (int64_t i = 0; in.sinks.data && i < lanes.count; ++i) {
      start_from(move_.sink(i), peak_[i], total_[i]);
    }
  }

  // Visits `keys`, as `sight` allows.
  void attend(Span keys) {
    const int64_t to = round_up(move_.lanes.count, kLanes);
    for (int64_t start = keys.start; start < keys.end; start += kKeys) {
      const Span block{start, std::min(start + kKeys, keys.end)};
      move_.read_keys(in_.k, block, k_), move_.read_keys(in_.v, block, v_);
      for (int64_t lane = 0; lane < to; lane += kTileColumns) {
        const Panel panel(sight, lane, std::min<int64_t>(kTileColumns, to - lane), block);
        if (panel.keys() <= 0) continue;
        const int64_t skip = panel.begin - start;
        product({k_ + skip * k_wide_, k_wide_, 1}, q_ + lane, kPitch, scores_, kTileColumns,
                panel.keys(), panel.width, in_.k.dim, false);
        for (int64_t i = 0; i < panel.width; i += kLanes) weigh(panel, i);
        mix(panel, {v_ + skip * v_wide_, 1, v_wide_});
      }
    }
  }

  // A query that saw no key gets 0.
  void finish(void* out, float* log_sum) {
    for (int64_t i = 0; i < move_.lanes.count; i += kLanes) {
      const Vec total = load(total_ + i);
      rescale(i, keep(total != 0, 1.0f / total));
    }
    move_.write_queries(in_.v, out_, rows_, out);
    for (int64_t i = 0; log_sum && i < move_.lanes.count; ++i) {
      log_sum[move_.row(i)] = peak_[i] * kLn2 + __builtin_log(total_[i]);
    }
  }

 private:
  RL_INLINE void rescale(int64_t lane, Vec factor) {
    for (float *at = out_ + lane, *end = at + in_.v.dim * kPitch; at < end; at += kPitch) {
      store(at, load(at) * factor);
    }
  }

  // Adds the weighted values to the output. A lane that sees none of these keys belongs to another
  // sequence, and is kept clear of the 0 * NaN that a bad value would give it.
  RL_INLINE void mix(const Panel& panel, Matrix<const float> values) {
    float* out = out_ + panel.lane;
    product(values, scores_, kTileColumns, panel.blind ? rows_ : out,
            panel.blind ? kTileColumns : kPitch, in_.v.dim, panel.width, panel.keys(),
            !panel.blind);
    for (int64_t i = 0; panel.blind && i < panel.width; i += kLanes) {
      const Ints sighted =
          sight.of(sight.low, panel.lane + i) < sight.of(sight.high, panel.lane + i);
      for (int64_t d = 0; d < in_.v.dim; ++d) {
        float* at = out + d * kPitch + i;
        store(at, load(at) + keep(sighted, load(rows_ + d * kTileColumns + i)));
      }
    }
  }

  // Turns one vector's column of products into weights under the running peak.
  RL_INLINE void weigh(const Panel& panel, int64_t column) {
    const int64_t lane = panel.lane + column, keys = panel.keys();
    float* scores = scores_ + column;
    const Scoring scoring = scoring_;
    const Vec before = load(peak_ + lane);
    Vec peak = before, total = {};
    for (int64_t j = 0; j < keys; ++j) {
      Vec score = scoring.capped(load(scores + j * kTileColumns)) * scoring.gain2;
      if (!panel.open) score = sight.sees(lane, panel.begin + j) ? score : splat(-kInf);
      store(scores + j * kTileColumns, score);
      peak = max(score, peak);
    }
#pragma GCC unroll 4
    for (int64_t j = 0; j < keys; ++j) {
      const Vec weight = exp2(max(splat(kExp2Floor), load(scores + j * kTileColumns) - peak));
      store(scores + j * kTileColumns, weight);
      total += weight;
    }
    const Vec factor = exp2(max(splat(kExp2Floor), before - peak));
    store(peak_ + lane, peak), store(total_ + lane, fma(load(total_ + lane), factor, total));
    if (to_bits(peak > before)) rescale(lane, factor);
  }

  const Attention& in_;
  const Mover move_;
  const Scoring scoring_;
  const int64_t k_wide_ = wide(in_.k), v_wide_ = wide(in_.v), widest_ = std::max(k_wide_, v_wide_);
  Workspace memory_{(k_wide_ + v_wide_) * (kPitch + kKeys) + widest_ * kQueries};
  float *const q_ = memory_.take(k_wide_ * kPitch), *const out_ = memory_.take(v_wide_ * kPitch);
  float* const rows_ = memory_.take(widest_ * kQueries);
  float *const k_ = memory_.take(k_wide_ * kKeys), *const v_ = memory_.take(v_wide_ * kKeys);
  alignas(64) float scores_[kKeys * kTileColumns], peak_[kQueries], total_[kQueries];
};

// The tiles of queries of one key head, in order. None crosses the end of a segment.
inline std::vector<Lanes> query_tiles(const Attention& in, const Tree& tree) {
  std::vector<Lanes> tiles;
  for (int64_t s = 0; s < tree.count; ++s) {
    const int64_t end = tree.segments[s].end * in.group();
    for (int64_t first = tree.segments[s].start * in.group(); first < end; first += kQueries) {
      tiles.push_back({0, first, std::min(kQueries, end - first), s});
    }
  }
  return tiles;
}

// Calls visit(keys) for the tile's own segment and each ancestor within the window, with `sight`
// filled in if there is one.
template <class Visit>
void walk_path(const Attention& in, const Tree& tree, Lanes lanes, Sight* sight,
               const Visit& visit) {
  const Segment& own = tree.segments[lanes.segment];
  for (int64_t s = lanes.segment; s >= 0; s = tree.segments[s].parent) {
    const Segment& keys = tree.segments[s];
    const auto seen_by = [&](int64_t lane) {
      const int64_t token = (lanes.first + std::min(lane, lanes.count - 1)) / in.group();
      // Where the query would lie if its path were laid out right after these keys.
      const int64_t place = keys.start + token - own.start + own.position - keys.position;
      const int64_t low = in.window ? std::max(keys.start, place - in.window + 1) : keys.start;
      return Span{std::min(low, keys.end), tree.causal ? std::min(place + 1, keys.end) : keys.end};
    };
    const Span all{seen_by(0).start, seen_by(lanes.count - 1).end};
    if (all.start == keys.end && keys.start < keys.end) return;
    if (all.start == all.end) continue;
    for (int64_t i = 0; sight && i < round_up(lanes.count, kLanes); ++i) {
      const Span seen = seen_by(i);
      sight->low[i] = seen.start, sight->high[i] = seen.end;
    }
    visit(all);
  }
}

}  // namespace rl::RL_ISA
