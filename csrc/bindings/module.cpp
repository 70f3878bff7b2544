// rl_engine._C: loads the kernels, reports how they were built, and holds native envs and replay.
//
// The kernels are a second library because they link against torch's, which the loader can only
// find once torch has been imported. This module imports it first, wherever it is installed.
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <cstdlib>
#include <string>

#include "bindings/bound.h"
#include "bindings/envs.h"
#include "bindings/replay.h"

namespace py = pybind11;

namespace {

using Fact = const char* (*)(const char* key);

Fact load_kernels() {
  py::module_::import("torch");
  const py::object spec =
      py::module_::import("importlib.util").attr("find_spec")("rl_engine._kernels");
  if (spec.is_none()) throw py::import_error("the library rl_engine._kernels is missing");
  const py::bytes path = py::module_::import("os").attr("fsencode")(spec.attr("origin"));
  void* library = dlopen(std::string(path).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* fact = library ? dlsym(library, "rl_engine_fact") : nullptr;
  if (!fact) throw py::import_error(dlerror());
  return reinterpret_cast<Fact>(fact);
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  const Fact fact = load_kernels();
  if (!*fact("isa")) {
    throw py::import_error(std::string("RL_ENGINE_CPU_ISA is '") +
                           std::getenv("RL_ENGINE_CPU_ISA") +
                           "', but this machine runs only: " + fact("available_isas"));
  }
  m.doc() = "Loads rl_engine's compiled kernels, and reports how they were built.";
  m.def("isa", [fact] { return fact("isa"); }, "The instruction set that the CPU kernels use.");
  m.def(
      "available_isas", [fact] { return py::str(fact("available_isas")).attr("split")(); },
      "The instruction sets that this machine can run, slowest first.");
  m.def(
      "cpu_traits", [fact] { return py::str(fact("cpu_traits")).attr("split")(); },
      "Those of 'intel', 'amx' and 'bfmmla' that describe the processor.");
  m.def(
      "gpu", [fact] { return fact("gpu"); },
      "The GPU platform and architectures that were built, such as 'cuda 8.0 9.0'; empty for "
      "none.");
  m.def("compiler", [] { return __VERSION__; }, "The version of the C++ compiler.");
  using rl::bindings::Bound;
  py::class_<Bound>(m, "Bound", "Takes over the address that a `bind_*` op has given.")
      .def(py::init([](intptr_t address) { return reinterpret_cast<Bound*>(address); }))
      .def("call", &Bound::call, py::call_guard<py::gil_scoped_release>());
  rl::envs::bind(m);
  rl::replay::bind(m);
}
