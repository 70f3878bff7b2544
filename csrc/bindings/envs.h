// The native envs and normalisers, over arrays that Python owns. Part of module.cpp.
//
// What lasts is held as a buffer, whose size is checked once. What comes with each step is passed
// by address, and the caller vouches for it: a buffer costs more to ask for than the step takes.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>
#include <vector>

#include "envs/batch.h"
#include "envs/moments.h"

namespace rl::envs {

namespace py = pybind11;

// Keeps arrays alive, and at their addresses.
class Held {
 public:
  template <class T>
  void hold(const py::dict& arrays, const char* name, int64_t count, T*& pointer) {
    py::buffer_info info = arrays[name].cast<py::buffer>().request(/*writable=*/true);
    if (!PyBuffer_IsContiguous(info.view(), 'C') ||
        info.size * info.itemsize != count * int64_t(sizeof(T))) {
      throw py::value_error(std::string(name) + " has the wrong size, or is not contiguous");
    }
    pointer = static_cast<T*>(info.ptr);
    buffers_.push_back(std::move(info));
  }

 private:
  std::vector<py::buffer_info> buffers_;
};

template <class T>
const T* at(uintptr_t address) {
  return reinterpret_cast<const T*>(address);
}

class BoundBatch : Held {
 public:
  BoundBatch(const std::string& task, const py::dict& arrays, int64_t size, int64_t step_limit,
             int64_t frame_skip, double option)
      : batch_{size, step_limit, frame_skip, option} {
    const auto found = std::find_if(kinds().begin(), kinds().end(),
                                    [&](const Kind& kind) { return kind.name == task; });
    if (found == kinds().end()) throw py::value_error("there is no native env " + task);
    kind_ = &*found;
    hold(arrays, "states", size * kStateSize, batch_.states);
    hold(arrays, "ages", size, batch_.ages);
    hold(arrays, "randoms", size, batch_.randoms);
    hold(arrays, "observations", size * kind_->observation_size, batch_.observations);
    hold(arrays, "next_observations", size * kind_->observation_size, batch_.next_observations);
    hold(arrays, "rewards", size, batch_.rewards);
    hold(arrays, "terminated", size, batch_.terminated);
    hold(arrays, "truncated", size, batch_.truncated);
    hold(arrays, "starts", size, batch_.starts);
    hold(arrays, "masks", size * kind_->mask_size, batch_.masks);
    hold(arrays, "next_masks", size * kind_->mask_size, batch_.next_masks);
  }

  int64_t step(uintptr_t actions) const { return kind_->step(batch_, at<void>(actions)); }
  void begin() const { kind_->begin(batch_); }

 private:
  const Kind* kind_;
  Batch batch_;
};

class BoundMoments : protected Held {
 protected:
  BoundMoments(const py::dict& arrays, int64_t rows, int64_t width, float clip, int64_t outputs)
      : moments_{rows, width, nullptr, nullptr, nullptr, clip} {
    hold(arrays, "mean", width, moments_.mean);
    hold(arrays, "var", width, moments_.var);
    hold(arrays, "count", 1, moments_.count);
    hold(arrays, "out", outputs * rows * width, out_);
  }

  Moments moments_;
  float* out_;
};

class ObservationScaler : BoundMoments {
 public:
  ObservationScaler(const py::dict& arrays, int64_t rows, int64_t width, float clip)
      : BoundMoments(arrays, rows, width, clip, 2) {
    hold(arrays, "forgiven", width, moments_.forgiven);
  }

  void run(uintptr_t current, uintptr_t following, bool learn, uintptr_t counted) const {
    standardize(moments_, at<float>(current), at<float>(following), learn, at<bool>(counted), out_);
  }
};

class RewardScaler : BoundMoments {
 public:
  RewardScaler(const py::dict& arrays, int64_t rows, double gamma, float clip)
      : BoundMoments(arrays, rows, 1, clip, 1), gamma_(gamma) {
    hold(arrays, "returns", rows, returns_);
  }

  void run(uintptr_t rewards, uintptr_t starts, bool learn, uintptr_t counted) const {
    scale_rewards(moments_, at<float>(rewards), at<bool>(starts), gamma_, learn, at<bool>(counted),
                  returns_, out_);
  }

 private:
  double gamma_;
  double* returns_;
};

inline void bind(py::module_& m) {
  py::class_<BoundBatch>(m, "EnvBatch", "Native envs over the caller's arrays.")
      .def(py::init<const std::string&, const py::dict&, int64_t, int64_t, int64_t, double>())
      .def("step", &BoundBatch::step,
           "Takes the address of one action for each row. Returns the first row whose action is "
           "invalid, having changed nothing, or else -1.")
      .def("begin", &BoundBatch::begin,
           "Begins an episode in the rows that `starts` marks, and observes all.");
  py::class_<ObservationScaler>(m, "ObservationScaler", "The step of NormalizeObservations.")
      .def(py::init<const py::dict&, int64_t, int64_t, float>())
      .def("run", &ObservationScaler::run);
  py::class_<RewardScaler>(m, "RewardScaler", "The step of NormalizeRewards.")
      .def(py::init<const py::dict&, int64_t, double, float>())
      .def("run", &RewardScaler::run);
}

}  // namespace rl::envs
