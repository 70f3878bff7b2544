// Attention's forward pass. Bound by the multiply-add units: two products for each block of keys,
// with the scores kept in L1 between them.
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
    walk_path(a.in, a.tree, lanes, &attender.sight, [&](Span keys) { attender.attend(keys); });
    attender.finish(a.out, a.log_sum);
  });
}

}  // namespace rl::RL_ISA
