// Linear layers on the few rows of a decoding step. Each weight is read from memory once, as it
// lies. That read bounds the kernel up to about 12 rows, and hides behind the multiply-adds beyond.
//
// A vector holds four consecutive words, a quad, from each of kLanes / 4 rows of a, and a quad of
// the weight is broadcast against it. So at most three rows' lanes are wasted, and an element is
// four running sums that are added at the end, in one order whatever the batch and the threads.
#pragma once

#include <array>

#include "cpu/matmul_operands.h"
#include "cpu/threads.h"

namespace rl::RL_ISA::few_rows {

constexpr int kVecRows = kLanes / 4;  // rows of a in a vector
constexpr int kPanelVecs = 3;         // vectors of them in a tile
#if defined(RL_AVX512) || defined(RL_NEON)
constexpr int kStrip = 8;  // rows of the weight in a tile: 24 of 32 registers
#else
constexpr int kStrip = 4;  // 12 of 16
#endif
constexpr int64_t kBatch = 96;  // the most rows of a for one read of the weight
// A task is a chunk of a weight's rows. It stays in L2, beside the next one on its way in.
constexpr int64_t kChunkWords = 12 << 10, kChunkUnit = 16, kLargestChunk = 128;

RL_INLINE Vec broadcast_quad(const float* from) {
#if defined(RL_AVX512)
  return _mm512_broadcast_f32x4(_mm_loadu_ps(from));
#elif defined(RL_AVX2)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i += 4) std::memcpy(lanes + i, from, 16);
  return load(lanes);
#endif
}

// The same from four bf16 values.
RL_INLINE Vec broadcast_widened(const void* from) {
#if defined(RL_AVX512) || defined(RL_AVX2)
  int64_t quad;
  std::memcpy(&quad, from, sizeof quad);
#endif
#if defined(RL_AVX512)
  return (Vec)_mm512_unpacklo_epi16(__m512i{}, _mm512_set1_epi64(quad));
#elif defined(RL_AVX2)
  return (Vec)_mm256_unpacklo_epi16(__m256i{}, _mm256_set1_epi64x(quad));
#else
  uint16_t lanes[kLanes];
  for (int i = 0; i < kLanes; i += 4) std::memcpy(lanes + i, from, 8);
  return from_bfloat16(bit_cast<Halves>(lanes));
#endif
}

template <int Odd>
constexpr int every_second(int i) {
  return (i & 2 ? kLanes : 0) + (i & ~3) + 2 * (i & 1) + Odd;
}

// Each quad becomes a0 + a1, a2 + a3, b0 + b1, b2 + b3.
RL_INLINE Vec add_neighbours(Vec a, Vec b) {
  return shuffle<every_second<0>>(a, b) + shuffle<every_second<1>>(a, b);
}

struct Tile {
  const float* panel;
  const char* strip;
  int64_t strip_pitch, quads;  // The pitch is in bytes.
  float* sums;                 // [rows, kLargestChunk]
  // Memory that the next task will need. Each step asks for some, and moves on by ahead_step.
  uintptr_t ahead;
  int64_t ahead_step;
};

// With `Widens`, the strip holds bf16 values for fp32 rows.
template <bool Pairs, bool Widens, int Vecs>
void multiply_tile(const Tile& t) {
  constexpr int kQuadBytes = Widens ? 8 : 16;
  Vec sums[Vecs][kStrip] = {};
  const float* panel = t.panel;
  const char* strip = t.strip;
  const int64_t pitch = t.strip_pitch, step = t.ahead_step;
  uintptr_t ahead = t.ahead;
  for (int64_t q = t.quads; q > 0;
       --q, panel += Vecs * kLanes, strip += kQuadBytes, ahead += step) {
    for (int i = 0; i < kStrip * kQuadBytes; i += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + i), 0, 2);
    }
    Vec rows[Vecs];
    for (int v = 0; v < Vecs; ++v) rows[v] = load(panel + v * kLanes);
#pragma GCC unroll 8
    for (int j = 0; j < kStrip; ++j) {
      const char* quad = strip + j * pitch;
      const Vec weight =
          Widens ? broadcast_widened(quad) : broadcast_quad(reinterpret_cast<const float*>(quad));
#pragma GCC unroll 4
      for (int v = 0; v < Vecs; ++v) sums[v][j] = multiply_add<Pairs>(weight, rows[v], sums[v][j]);
    }
  }
  float* const out = t.sums;
#pragma GCC unroll 4
  for (int v = 0; v < Vecs; ++v) {
#pragma GCC unroll 2
    for (int j = 0; j < kStrip; j += 4) {
      float lanes[kLanes];
      store(lanes, add_neighbours(add_neighbours(sums[v][j], sums[v][j + 1]),
                                  add_neighbours(sums[v][j + 2], sums[v][j + 3])));
      for (int r = 0; r < kVecRows; ++r) {
        std::memcpy(out + (v * kVecRows + r) * kLargestChunk + j, lanes + 4 * r, 16);
      }
    }
  }
}

template <bool Pairs, bool Widens = false>
constexpr std::array kTiles{multiply_tile<Pairs, Widens, 1>, multiply_tile<Pairs, Widens, 2>,
                            multiply_tile<Pairs, Widens, 3>};

// Some rows of one layer's weight, for one batch of the rows of a.
struct Task {
  const LinearLayer* layer = nullptr;  // none once the work has run out
  int64_t batch, first, count, column;
};

// One thread's part of a call.
class Worker {
 public:
  Worker(const Matmul& x, int64_t batch_rows, int64_t chunk)
      : x_(x), a_(x.a, x), batch_rows_(batch_rows), quads_(ceil_div(a_.words(), 4)) {
    const int64_t rows = round_up(batch_rows, kVecRows), line = round_up(4 * quads_, 16);
    sums_ = scratch(rows * kLargestChunk + (rows + chunk) * line);
    panels_ = sums_ + rows * kLargestChunk;
    converted_ = panels_ + rows * line;
  }

  void run(const Task& task, const Task& next) {
    if (task.batch != batch_) pack(task.batch);
    const Lines weight(task.layer->weight, x_);
    const int64_t strips = ceil_div(task.count, kStrip), line = 4 * quads_;
    // A strip that only one panel will pass is widened in registers.
    const bool widens = count_ == 1 && weight.x.dtype == DType::kBFloat16 && !weight.pairs &&
                        weight.precision != DType::kFloat16 && weight.x.column_stride == 1;
    const bool in_place = (widens || weight.in_place()) && weight.words() == line && line > 0;
    const auto& tiles = weight.pairs ? kTiles<kMayPair> : kTiles<false>;

    for (int64_t i = 0, bytes = element_bytes(x_.c.dtype); i < rows_; ++i) {
      const int64_t offset = x_.c.offset(batch_ * batch_rows_ + i, task.column);
      prefetch_result(static_cast<char*>(x_.c.data) + offset * bytes, task.count * bytes);
    }
    Tile tile{nullptr, nullptr, 0, quads_, nullptr, reinterpret_cast<uintptr_t>(panels_), 0};
    if (next.layer && quads_ > 0 && next.layer->weight.column_stride == 1) {
      const Lines coming(next.layer->weight, x_);
      const int64_t bytes = coming.address(next.count, 0) - coming.address(0, 0);
      tile.ahead = reinterpret_cast<uintptr_t>(coming.address(next.first, 0));
      tile.ahead_step = std::min<int64_t>(ceil_div(bytes, count_ * strips * quads_), 16 * kStrip);
    }
    for (int64_t p = 0; p < count_; ++p) {
      tile.panel = panels_ + first_vec_[p] * quads_ * kLanes;
      for (int64_t j = 0; j < task.count; j += kStrip, tile.ahead += tile.ahead_step * quads_) {
        const bool direct = in_place && j + kStrip <= task.count;
        if (direct) {
          tile.strip = weight.address(task.first + j, 0);
          tile.strip_pitch = weight.x.row_stride * element_bytes(weight.x.dtype);
        } else {
          float* strip = converted_ + (count_ > 1 ? j * line : 0);
          for (int64_t r = 0; p == 0 && r < kStrip; ++r) {
            weight.read_along(task.first + std::min(j + r, task.count - 1), 0, line,
                              strip + r * line);
          }
          tile.strip = reinterpret_cast<const char*>(strip), tile.strip_pitch = 4 * line;
        }
        tile.sums = sums_ + first_vec_[p] * kVecRows * kLargestChunk + j;
        const int64_t vecs = first_vec_[p + 1] - first_vec_[p];
        (direct && widens ? kTiles<false, true> : tiles)[vecs - 1](tile);
      }
    }

    float bias[kLargestChunk];
    const auto& given = task.layer->bias;
    if (given.data) {
      read(given.data, given.dtype, given.offset(0, task.first), given.column_stride, task.count,
           bias);
    }
    for (int64_t i = 0; i < rows_; ++i) {
      finish(x_, batch_ * batch_rows_ + i, task.column, task.count, sums_ + i * kLargestChunk,
             given.data ? bias : nullptr);
    }
  }

 private:
  // Lays a batch's rows out as [panel][quad][row][4].
  void pack(int64_t batch) {
    batch_ = batch, rows_ = std::min(batch_rows_, x_.m - batch * batch_rows_);
    const int64_t vecs = ceil_div(rows_, kVecRows), quads = quads_;
    count_ = ceil_div(vecs, kPanelVecs);
    // The panels share the vectors evenly, since a tile of one vector is slow.
    for (int64_t p = 0; p <= count_; ++p) first_vec_[p] = p * vecs / count_;
    const bool in_place = a_.in_place() && a_.words() == 4 * quads;
    for (int64_t p = 0; p < count_; ++p) {
      const int64_t first = first_vec_[p] * kVecRows, height = first_vec_[p + 1] * kVecRows - first;
      for (int64_t r = 0; r < height; ++r) {
        // Spare lanes repeat the last row, and their sums are dropped.
        const int64_t row = batch * batch_rows_ + std::min(first + r, rows_ - 1);
        if (!in_place) a_.read_along(row, 0, 4 * quads, converted_);
        const float* from = in_place ? a_.at(row, 0) : converted_;
        float* to = panels_ + 4 * (first * quads + r);
        for (int64_t q = 0; q < quads; ++q) std::memcpy(to + 4 * q * height, from + 4 * q, 16);
      }
    }
  }

  const Matmul& x_;
  const Lines a_;
  const int64_t batch_rows_, quads_;
  float *sums_, *panels_, *converted_;
  int64_t batch_ = -1, rows_ = 0, count_ = 0;   // the packed batch, its rows and its panels
  int64_t first_vec_[kBatch / kPanelVecs + 1];  // of each panel
};

inline void multiply(const Matmul& x, const Context& context) {
  const int64_t batches = ceil_div(x.m, kBatch);
  const int64_t batch_rows = round_up(ceil_div(x.m, batches), kVecRows);
  const int64_t words = std::max<int64_t>(Lines(x.a, x).words(), 1);
  const int64_t chunk = std::min(round_up(ceil_div(kChunkWords, words), kChunkUnit), kLargestChunk);
  int64_t chunks = 0;
  for (int64_t i = 0; i < x.layer_count; ++i) chunks += ceil_div(x.layers[i].outputs, chunk);

  std::atomic<int64_t> taken{0};
  const auto take = [&]() -> Task {
    const int64_t index = taken.fetch_add(1, std::memory_order_relaxed), batch = index / chunks;
    if (batch * batch_rows >= x.m) return {};
    int64_t first = index % chunks * chunk, column = 0;
    const LinearLayer* layer = x.layers;
    for (; first >= layer->outputs; column += layer++->outputs) {
      first -= round_up(layer->outputs, chunk);
    }
    return {layer, batch, first, std::min(chunk, layer->outputs - first), column + first};
  };
  // Reading a weight costs about as much as 8 rows of arithmetic.
  const int64_t threads = useful_threads(context, std::max<int64_t>(x.m, 8) * x.n * x.k);
  // A thread takes a task early so as to prefetch it, unless that could leave others with none.
  const bool early = batches * chunks >= 4 * threads;
  parallel(context, std::min(threads, batches * chunks), INT32_MAX, [&](int64_t) {
    Worker worker(x, batch_rows, chunk);
    for (Task task = take(); task.layer;) {
      const Task next = early ? take() : Task{};
      worker.run(task, next);
      task = early ? next : take();
    }
  });
}

}  // namespace rl::RL_ISA::few_rows
