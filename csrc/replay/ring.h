// The ring of steps. rl_engine/replay/index.py describes its arrays, and ring.py defines `add`.
#pragma once

#include <cstdint>
#include <vector>

namespace rl::replay {

enum Flag : uint8_t { kStep = 1, kTerminated = 2, kTruncated = 4, kStart = 8 };
enum Kind { kObservation, kMask, kOther };

// A stored leaf. In a stack, a frame lies in `pieces` pieces that alternate with the other frames':
// one piece if they are joined along the first axis, and one for each pixel if along the last.
struct Column {
  char* data;
  Kind kind;
  int64_t pieces, piece_bytes, frames;
  int64_t source, next_source;  // among a batch's inputs; -1 for none

  int64_t bytes() const { return pieces * piece_bytes; }
  char* at(int64_t slot) const { return data + slot * bytes(); }
};

struct Ring {
  int64_t lanes, rows, history;
  bool waits;                                    // for the next step's action mask
  int64_t terminated, truncated, starts, valid;  // among a batch's inputs; -1 for none
  uint8_t* flags;
  int32_t *behind, *ahead;
  int64_t* cursors;
  bool* running;
  int64_t* totals;
  std::vector<Column> columns;
  std::vector<int64_t> changed;  // the slots that gained or lost a step in the last `add`

  int64_t size() const { return lanes * rows; }
  int64_t steps() const { return totals[0]; }
  bool is_step(int64_t slot) const { return flags[slot] & kStep; }

  // Along the slot's lane, by at most `rows`.
  int64_t later(int64_t slot, int64_t by = 1) const {
    slot += by * lanes;
    return slot < size() ? slot : slot - size();
  }
  int64_t earlier(int64_t slot, int64_t by = 1) const {
    slot -= by * lanes;
    return slot >= 0 ? slot : slot + size();
  }

  // The slot with frame `frame` of the stack whose newest frame is in `slot`.
  int64_t frame_of(int64_t slot, int64_t frame) const {
    const int64_t back = history - 1 - frame;
    return back == 0 ? slot : earlier(slot, back < behind[slot] ? back : behind[slot]);
  }

  // Takes contiguous [steps, lanes, ...] inputs. Returns a column whose observations are not
  // stacks, having changed nothing, or else -1.
  int64_t add(int64_t steps, const char* const* inputs);

  // Fills `slots` with steps, of which there must be one.
  void draw(uint64_t& random, int64_t* slots, int64_t n) const;
};

}  // namespace rl::replay
