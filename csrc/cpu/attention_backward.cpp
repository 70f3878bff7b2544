// Attention's backward pass. Bound by the multiply-add units: five products for each block of keys.
// A task takes a run of query tiles and sums their key and value gradients in a buffer of its own.
// The buffers are then added in order, so the result is the same on every run.
#include <memory>

#include "cpu/attention.h"

namespace rl::RL_ISA {
namespace {

// Tiles [begin, end) of one key head, and their gradients for `keys`.
struct Task {
  int64_t kv_head, begin, end;
  Span keys;
  float *d_k = nullptr, *d_v = nullptr;
};

class TileGradient {
 public:
  Sight sight;

  TileGradient(const AttentionBackward& a, Lanes lanes) : a_(a), move_{a.in, lanes} {
    move_.read_queries(a.out, q_), move_.read_queries(a.d_out, d_out_);
    for (int64_t i = 0; i < lanes.count; ++i) {
      Vec dot = {};
      for (int64_t at = i * v_wide_; at < (i + 1) * v_wide_; at += kLanes) {
        dot = fma(load(q_ + at), load(d_out_ + at), dot);
      }
      delta_[i] = sum_lanes(dot);
      log2_sum_[i] = a.log_sum[move_.row(i)] / kLn2;
      if (a.d_sinks) {
        const float weight = __builtin_exp2f(std::min(move_.sink(i) - log2_sum_[i], 0.0f));
        a.d_sinks[move_.row(i)] = -weight * delta_[i];
      }
    }
    move_.read_queries(a.in.q, q_);
    move_.to_lanes(a.in.q, q_, q_lanes_), move_.to_lanes(a.d_out, d_out_, d_out_lanes_);
    std::fill_n(d_q_lanes_, a.in.q.dim * kPitch, 0.0f);
  }

  void visit(Span keys, const Task& task) {
    const int64_t count = move_.lanes.count, padded = round_up(count, kLanes);
    for (int64_t start = keys.start; start < keys.end; start += kKeys) {
      const Span block{start, std::min(start + kKeys, keys.end)};
      move_.read_keys(a_.in.k, block, k_), move_.read_keys(a_.in.v, block, v_);
      for (int64_t lane = 0; lane < padded; lane += kTileColumns) {
        through_panel({sight, lane, std::min<int64_t>(kTileColumns, padded - lane), block}, block);
      }
      const int64_t at = start - task.keys.start, rows = block.end - start;
      float *d_k = task.d_k + at * k_wide_, *d_v = task.d_v + at * v_wide_;
      product({weights_, kPitch, 1}, d_out_, v_wide_, d_v, v_wide_, rows, v_wide_, count, true);
      product({d_scores_, kPitch, 1}, q_, k_wide_, d_k, k_wide_, rows, k_wide_, count, true);
    }
  }

  void finish() { move_.write_queries(a_.in.q, d_q_lanes_, q_, a_.d_q); }

 private:
  // Fills the panel's columns of `weights_` and `d_scores_`, and adds to the queries' gradient.
  void through_panel(const Panel& panel, Span block) {
    for (int64_t key = block.start; key < block.end; ++key) {
      if (key >= panel.begin && key < panel.end) continue;
      const int64_t at = (key - block.start) * kPitch + panel.lane;
      for (int64_t i = at; i < at + panel.width; i += kLanes) {
        store(weights_ + i, Vec{}), store(d_scores_ + i, Vec{});
      }
    }
    const int64_t keys = panel.keys(), skip = panel.begin - block.start, dim = a_.in.k.dim;
    if (keys <= 0) return;
    const float *k = k_ + skip * k_wide_, *v = v_ + skip * v_wide_;
    float* weights = weights_ + skip * kPitch + panel.lane;
    float* d_scores = d_scores_ + skip * kPitch + panel.lane;
    product({k, k_wide_, 1}, q_lanes_ + panel.lane, kPitch, weights, kPitch, keys, panel.width, dim,
            false);
    product({v, v_wide_, 1}, d_out_lanes_ + panel.lane, kPitch, d_scores, kPitch, keys, panel.width,
            a_.in.v.dim, false);

    const Scoring scoring(a_.in);
    const float scale = a_.in.scale;
    for (int64_t i = 0; i < panel.width; i += kLanes) {
      const Vec log2_sum = load(log2_sum_ + panel.lane + i), delta = load(delta_ + panel.lane + i);
      for (int64_t j = 0, at = i; j < keys; ++j, at += kPitch) {
        const Vec y = scoring.capped(load(weights + at));
        Vec weight = exp2(clamp(y * scoring.gain2 - log2_sum, kExp2Floor, 1.0f));
        if (!panel.open) weight = keep(sight.sees(panel.lane + i, panel.begin + j), weight);
        Vec d_score = weight * ((load(d_scores + at) - delta) * scale);
        if (scoring.squash) d_score *= fma(-y, y, splat(1.0f));
        store(weights + at, weight), store(d_scores + at, d_score);
      }
    }
    product({k, 1, k_wide_}, d_scores, kPitch, d_q_lanes_ + panel.lane, kPitch, dim, panel.width,
            keys, true);
  }

  const AttentionBackward& a_;
  const Mover move_;
  const int64_t k_wide_ = wide(a_.in.k), v_wide_ = wide(a_.in.v);
  const int64_t widest_ = std::max(k_wide_, v_wide_);
  Workspace memory_{widest_ * (3 * kPitch + 2 * kQueries + 2 * kKeys) + 2 * kKeys * kPitch};
  float* const q_ = memory_.take(widest_ * kQueries);  // It holds the output at first.
  float* const d_out_ = memory_.take(v_wide_ * kQueries);
  float* const q_lanes_ = memory_.take(k_wide_ * kPitch);
  float* const d_out_lanes_ = memory_.take(v_wide_ * kPitch);
  float* const d_q_lanes_ = memory_.take(k_wide_ * kPitch);
  float *const k_ = memory_.take(k_wide_ * kKeys), *const v_ = memory_.take(v_wide_ * kKeys);
  float* const weights_ = memory_.take(kKeys * kPitch);
  float* const d_scores_ = memory_.take(kKeys * kPitch);
  float delta_[kQueries] = {}, log2_sum_[kQueries] = {};
};

// Cuts the tiles into runs of equal cost, as few as keep every thread busy. One key head's.
std::vector<Task> split(const AttentionBackward& a, const std::vector<Lanes>& tiles, int threads) {
  int64_t runs = 1;
  while (a.in.kv_heads * runs % threads && a.in.kv_heads * runs < 4 * threads) ++runs;
  std::vector<double> cost(tiles.size() + 1);
  std::vector<Span> reach(tiles.size(), Span{INT64_MAX, 0});
  for (size_t t = 0; t < tiles.size(); ++t) {
    cost[t + 1] = cost[t];
    walk_path(a.in, a.tree, tiles[t], nullptr, [&](Span keys) {
      cost[t + 1] += double(keys.end - keys.start + 8) * (tiles[t].count + 8);
      reach[t] = {std::min(reach[t].start, keys.start), std::max(reach[t].end, keys.end)};
    });
  }
  std::vector<Task> tasks;
  for (int64_t t = 0, current = -1; t < static_cast<int64_t>(tiles.size()); ++t) {
    const int64_t run = (cost[t] + cost[t + 1]) / 2 / cost.back() * runs;
    if (std::exchange(current, run) != run) tasks.push_back({0, t, t, reach[t]});
    Task& task = tasks.back();
    task.end = t + 1;
    task.keys = {std::min(task.keys.start, reach[t].start), std::max(task.keys.end, reach[t].end)};
  }
  return tasks;
}

}  // namespace

void run(const AttentionBackward& a, const Context& context) {
  const std::vector<Lanes> tiles = query_tiles(a.in, a.tree);
  const std::vector<Task> runs = split(a, tiles, context.threads);
  const int64_t k_wide = wide(a.in.k), v_wide = wide(a.in.v), both = k_wide + v_wide;
  const int64_t heads = a.in.kv_heads;

  int64_t total = 0;
  for (const Task& run : runs) total += heads * run.keys.size() * both;
  const std::unique_ptr<float[]> memory(new float[total]);
  std::vector<Task> tasks;
  for (int64_t head = 0, used = 0; head < heads; ++head) {
    for (Task task : runs) {
      task.kv_head = head, task.d_k = memory.get() + used;
      task.d_v = task.d_k + task.keys.size() * k_wide;
      used += task.keys.size() * both;
      tasks.push_back(task);
    }
  }

  parallel_uneven(context, tasks.size(), [&](int64_t i) {
    const Task& task = tasks[i];
    std::fill_n(task.d_k, task.keys.size() * both, 0.0f);
    for (int64_t t = task.begin; t < task.end; ++t) {
      Lanes lanes = tiles[t];
      lanes.kv_head = task.kv_head;
      TileGradient tile(a, lanes);
      walk_path(a.in, a.tree, lanes, &tile.sight, [&](Span keys) { tile.visit(keys, task); });
      tile.finish();
    }
  });

  parallel(context, a.in.keys * heads, both, [&](int64_t row) {
    float *d_k = scratch(both), *d_v = d_k + k_wide;
    std::fill_n(d_k, both, 0.0f);
    for (size_t r = 0; r < runs.size(); ++r) {
      const Task& task = tasks[row % heads * runs.size() + r];
      const int64_t key = row / heads, at = key - task.keys.start;
      if (key < task.keys.start || key >= task.keys.end) continue;
      for (int64_t d = 0; d < k_wide; ++d) d_k[d] += task.d_k[at * k_wide + d];
      for (int64_t d = 0; d < v_wide; ++d) d_v[d] += task.d_v[at * v_wide + d];
    }
    write(d_k, a.in.k.dim, a.d_k, a.in.dtype, row * a.in.k.dim);
    write(d_v, a.in.v.dim, a.d_v, a.in.dtype, row * a.in.v.dim);
  });
}

}  // namespace rl::RL_ISA
