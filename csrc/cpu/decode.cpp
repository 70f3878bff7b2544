// One new token's attention for each row. Reads each key and value once for all the neighbouring
// rows that see it in the same span, as a group does its prompt. Bound by that read, since a step
// goes through all the model's weights between two visits to a layer's cache.
//
// A vector runs along the keys for the scores, and along the head for the output, so no lane is
// idle for a row that is alone. Blocks are counted from the end of their span, and a (row, query
// head) pair does the same arithmetic on a block whoever else sees it. So a row's bits depend
// neither on the other rows nor on the threads.
#include "cpu/attention.h"

namespace rl::RL_ISA {
namespace {

constexpr int64_t kBlock = 64;  // keys
constexpr int64_t kMaxPairs = 512;
constexpr int64_t kPairsAtOnce = 4 * kTileRows;  // whose scores stay in L1

// The pairs [from, to) of a team see these keys, which are at most a block.
struct Visit {
  Span keys;
  int64_t from, to;
};

// Neighbouring rows that one task takes, and the blocks that they see, newest first.
struct Team {
  int64_t first, rows;
  size_t begin, end;  // its visits
};

// Lists the blocks of the spans `seen`, one for each row, joining neighbours that have the same.
void add_visits(std::vector<Span>& seen, int64_t group, std::vector<Visit>& visits) {
  const auto newest = [&](size_t row) {
    return Span{std::max(seen[row].start, seen[row].end - kBlock), seen[row].end};
  };
  for (size_t from = 0; from < seen.size();) {
    const Span keys = newest(from);
    if (keys.size() == 0) {
      ++from;
      continue;
    }
    size_t to = from;
    for (; to < seen.size() && newest(to) == keys; ++to) seen[to].end = keys.start;
    visits.push_back({keys, int64_t(from) * group, int64_t(to) * group});
  }
}

// Cuts the rows into teams where their first spans differ, and so that every thread has work.
std::vector<Team> teams_of(const Decode& a, int threads, std::vector<Visit>& visits) {
  const int64_t rows = a.in.queries, group = a.in.group();
  const int64_t fair = std::max<int64_t>(ceil_div(rows * a.in.kv_heads, threads), 8);
  const int64_t most = std::min(fair, ceil_div(kMaxPairs, group));
  std::vector<Team> teams;
  std::vector<Span> seen;
  std::vector<int64_t> room;
  for (int64_t first = 0, size; first < rows; first += size) {
    const int64_t limit = std::min(most, rows - first);
    for (size = 1; size < limit && a.given(first + size, 0) == a.given(first, 0);) ++size;
    const size_t begin = visits.size();
    seen.resize(size), room.assign(size, a.room());
    for (int64_t index = a.spans_per_query - 1; index >= 0; --index) {
      for (int64_t i = 0; i < size; ++i) {
        seen[i] = a.visible(first + i, index, room[i]);
        room[i] -= seen[i].size();
      }
      add_visits(seen, group, visits);
    }
    teams.push_back({first, size, begin, visits.size()});
  }
  return teams;
}

// The softmax-weighted sum of the values for one team, built up a block at a time. It takes a run
// of key heads, whose keys lie side by side and are so read as one stream.
class Decoder {
 public:
  Decoder(const Attention& in, const Team& team, Span heads)
      : in_(in), team_(team), heads_(heads), scoring_(in) {
    for (int64_t head = heads.start; head < heads.end; ++head) {
      mover(head).read_queries(in.q, q_ + first_pair(head) * k_wide_);
    }
    std::fill_n(out_, pairs_ * v_wide_, 0.0f);
    std::fill_n(totals_, pairs_ * kLanes, 0.0f), std::fill_n(peaks_, pairs_, kLowest);
    for (int64_t pair = 0; in.sinks.data && pair < pairs_; ++pair) {
      const int64_t head = (heads.start + pair / (team.rows * group_)) * group_ + pair % group_;
      start_from(sink_of(in.sinks, head), peaks_[pair], totals_[pair * kLanes]);
    }
  }

  // `next` are the keys of the visit to come. They are fetched a few at a time, between the steps
  // of this one, since a burst of prefetches would stall it.
  void visit(const Visit& now, Span next) {
    const int64_t keys = now.keys.size();
    const int64_t few = ceil_div(next.size(), heads_.size() * (now.to - now.from + 3));
    const auto fetch_a_few = [&] {
      for (const int64_t end = std::min(next.start + few, next.end); next.start < end;) {
        fetch(in_.k, next.start), fetch(in_.v, next.start), ++next.start;
      }
    };
    for (int64_t head = heads_.start; head < heads_.end; ++head) {
      fetch_a_few();
      const Matrix<const float> k = rows_of(in_.k, now.keys, head);
      pack({k.data, 1, k.row_stride}, in_.k.dim, keys, k_, kBlock);
      fetch_a_few();
      const Matrix<const float> v = rows_of(in_.v, now.keys, head);
      const int64_t end = first_pair(head) + now.to;
      for (int64_t from = first_pair(head) + now.from; from < end; from += kPairsAtOnce) {
        const int64_t pairs = std::min(kPairsAtOnce, end - from);
        product({q_ + from * k_wide_, k_wide_, 1}, k_, kBlock, scores_, kBlock, pairs, keys,
                in_.k.dim, false);
        for (int64_t i = 0; i < pairs; ++i) {
          fetch_a_few();
          weigh(from + i, scores_ + i * kBlock, keys);
        }
        fetch_a_few();
        product({scores_, kBlock, 1}, v.data, v.row_stride, out_ + from * v_wide_, v_wide_, pairs,
                v_wide_, keys, true);
      }
    }
  }

  // A query that saw no key gets 0.
  void finish(void* out) {
    for (int64_t head = heads_.start, pair = 0; head < heads_.end; ++head) {
      const Mover move = mover(head);
      for (int64_t i = 0; i < move.lanes.count; ++i, ++pair) {
        const float total = sum_lanes(load(totals_ + pair * kLanes));
        rescale(pair, splat(total != 0 ? 1 / total : 0));
        write(out_ + pair * v_wide_, in_.v.dim, out, in_.dtype, move.row(i) * in_.v.dim);
      }
    }
  }

 private:
  Mover mover(int64_t head) const {
    return {in_, {head, team_.first * group_, team_.rows * group_}};
  }

  int64_t first_pair(int64_t head) const { return (head - heads_.start) * team_.rows * group_; }

  void fetch(const Heads& x, int64_t key) const {
    const int64_t bytes = element_bytes(in_.dtype);
    for (int64_t head = heads_.start; head < heads_.end; ++head) {
      const char* row = static_cast<const char*>(x.data) + x.offset(key, head) * bytes;
      for (int64_t at = 0; at < x.dim * bytes; at += 64) __builtin_prefetch(row + at, 0, 2);
      asm volatile("");  // GCC may delete a loop that only prefetches.
    }
  }

  // A block's rows in fp32 and whole vectors: where they lie, or else until the next call.
  Matrix<const float> rows_of(const Heads& x, Span keys, int64_t head) const {
    if (in_.dtype == DType::kFloat32 && x.dim == wide(x)) {
      return {static_cast<const float*>(x.data) + x.offset(keys.start, head), x.token_stride, 1};
    }
    mover(head).read_keys(x, keys, rows_);
    return {rows_, wide(x), 1};
  }

  RL_INLINE void rescale(int64_t pair, Vec factor) {
    for (float *at = out_ + pair * v_wide_, *end = at + v_wide_; at < end; at += kLanes) {
      store(at, load(at) * factor);
    }
  }

  // Turns one pair's row of products into weights under its running peak.
  RL_INLINE void weigh(int64_t pair, float* scores, int64_t keys) {
    const Scoring scoring = scoring_;
    const float before = peaks_[pair];
    Vec top = splat(before), total = {};
    for (int64_t j = 0; j < keys; j += kLanes) {
      Vec score = scoring.capped(load(scores + j)) * scoring.gain2;
      score = first_lanes(keys - j) ? score : splat(-kInf);
      store(scores + j, score);
      top = max(score, top);
    }
    const float peak = peaks_[pair] = max_lanes(top);
    for (int64_t j = 0; j < keys; j += kLanes) {
      const Vec weight = exp2(max(splat(kExp2Floor), load(scores + j) - peak));
      store(scores + j, weight);
      total += weight;
    }
    const Vec factor = exp2(max(splat(kExp2Floor), splat(before - peak)));
    store(totals_ + pair * kLanes, fma(load(totals_ + pair * kLanes), factor, total));
    rescale(pair, factor);
  }

  const Attention& in_;
  const Team& team_;
  const Span heads_;
  const Scoring scoring_;
  const int64_t k_wide_ = wide(in_.k), v_wide_ = wide(in_.v), widest_ = std::max(k_wide_, v_wide_);
  const int64_t group_ = in_.group();
  const int64_t pairs_ = heads_.size() * team_.rows * group_;
  Workspace memory_{2 * widest_ * (pairs_ + kBlock) + pairs_ * (kLanes + 1)};
  float* const q_ = memory_.take(pairs_ * k_wide_);
  float* const out_ = memory_.take(pairs_ * v_wide_);
  float* const rows_ = memory_.take(kBlock * widest_);
  float* const k_ = memory_.take(k_wide_ * kBlock);  // transposed
  float* const totals_ = memory_.take(pairs_ * kLanes);
  float* const peaks_ = memory_.take(pairs_);
  alignas(64) float scores_[kPairsAtOnce * kBlock];
};

}  // namespace

void run(const Decode& a, const Context& context) {
  std::vector<Visit> visits;
  const std::vector<Team> teams = teams_of(a, context.threads, visits);
  // A team's key heads are parted only as far as it takes to give the threads equal work.
  const int64_t count = teams.size(), heads = a.in.kv_heads, threads = context.threads;
  int64_t parts = 1;
  const auto uneven = [&](int64_t tasks) { return tasks < 4 * threads && tasks % threads; };
  while (parts < heads && (heads % parts || uneven(count * parts))) ++parts;
  parallel_uneven(context, count * parts, [&](int64_t task) {
    const Team& team = teams[task / parts];
    const int64_t head = task % parts * heads / parts;
    Decoder decoder(a.in, team, {head, head + heads / parts});
    for (size_t i = team.begin; i < team.end; ++i) {
      decoder.visit(visits[i], i + 1 < team.end ? visits[i + 1].keys : Span{});
    }
    decoder.finish(a.out);
  });
}

}  // namespace rl::RL_ISA
