// Attention's forward pass and its decoding step. Bound by the multiply-add units: two products
// for each block of keys, with the scores kept in L1 between them.
#include "cpu/attention.h"

namespace rl::RL_ISA {

void run(const AttentionForward& a, const Context& context) {
  const std::vector<Lanes> tiles = query_tiles(a.in, a.tree);
  const int64_t tasks = tiles.size() * a.in.kv_heads;
  // Last first, since later tiles see more keys.
  parallel_uneven(context, tasks, [&](int64_t task) {
    Lanes lanes = tiles[tiles.size() - 1 - task / a.in.kv_heads];
    lanes.kv_head = task % a.in.kv_heads;
    Attender attender(a.in, lanes);
    walk_path(a.in, a.tree, lanes, &attender.sight,
              [&](Span keys) { attender.attend(keys, 0, round_up(lanes.count, kLanes)); });
    attender.finish(a.out, a.log_sum);
  });
}

// Neighbouring queries with the same span, like a group's prompt, read its keys once together.
void run(const Decode& a, const Context& context) {
  const int64_t group = a.in.group(), pairs = a.in.queries * group;
  const int64_t tile = std::min(8 * group, kQueries);
  parallel_uneven(context, ceil_div(pairs, tile) * a.in.kv_heads, [&](int64_t task) {
    const int64_t first = task / a.in.kv_heads * tile;
    const Lanes lanes{task % a.in.kv_heads, first, std::min(tile, pairs - first)};
    Attender attender(a.in, lanes);
    for (int64_t index = 0; index < a.spans_per_query; ++index) {
      for (int64_t from = 0, to = 0; from < lanes.count; from = to) {
        attender.sight = {};
        Span keys = a.visible((first + from) / group, index);
        for (; to < lanes.count; ++to) {
          const Span seen = a.visible((first + to) / group, index);
          if (seen.end != keys.end) break;
          keys.start = std::min(keys.start, seen.start);
          attender.sight.low[to] = seen.start, attender.sight.high[to] = seen.end;
        }
        attender.attend(keys, from / kLanes * kLanes, round_up(to, kLanes));
      }
    }
    attender.finish(a.out, nullptr);
  });
}

}  // namespace rl::RL_ISA
