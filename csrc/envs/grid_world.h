// The native env for rl_engine/envs/grid_world.py, which states the rules. State: the agent's cell.
#pragma once

#include <algorithm>
#include <string_view>

#include "envs/classic.h"

namespace rl::envs {

struct GridWorld : Choosing<4> {
  static constexpr int kSide = 7, kObservations = kSide * kSide, kMasks = 4;
  static constexpr std::string_view kMap =
      "...#..."
      ".#.#.#."
      ".#...#."
      ".###.#."
      "...#..."
      "##.#.##"
      "......G";

  static int cell(const double* s) { return s[0] >= 0 && s[0] < kObservations ? int(s[0]) : 0; }

  // Where a move leads: up, right, down or left. A wall or the edge leaves the agent in place.
  static int moved(int from, int64_t action) {
    const int row = from / kSide + (action == 2) - (action == 0);
    const int column = from % kSide + (action == 1) - (action == 3);
    const bool inside = 0 <= row && row < kSide && 0 <= column && column < kSide;
    return inside && kMap[row * kSide + column] != '#' ? row * kSide + column : from;
  }

  static void reset(double* s, Random& random) {
    const auto open = std::count(kMap.begin(), kMap.end(), '.');
    size_t at = kMap.find('.');
    for (int skip = int(random.unit() * double(open)); skip > 0; --skip) {
      at = kMap.find('.', at + 1);
    }
    s[0] = double(at);
  }

  static bool step(double* s, Ahead, Action action, double, double& reward) {
    const int to = moved(cell(s), action);
    s[0] = to;
    reward += kMap[to] == 'G' ? 1.0 : -0.01;
    return kMap[to] == 'G';
  }

  static void observe(const double* s, float* out) {
    std::fill_n(out, kObservations, 0.0f);
    out[cell(s)] = 1;
  }

  static void mask(const double* s, bool* out) {
    for (int action = 0; action < kMasks; ++action) out[action] = moved(cell(s), action) != cell(s);
  }
};

}  // namespace rl::envs
