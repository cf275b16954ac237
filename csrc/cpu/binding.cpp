// The Python module. Only numbers cross it, so it needs no libtorch and outlives an upgrade of PyTorch.
#include <pybind11/pybind11.h>

#include <stdexcept>
#include <string>
#include <tuple>

#include "kernels.h"

namespace {

namespace py = pybind11;
using namespace chvit::cpu;

using Address = uintptr_t;
using Strided = std::tuple<Address, int64_t, int64_t>;  // with the strides of row and head
using Team = std::tuple<std::string, int>;              // the instruction set, and the number of threads

float* from_python(Address address) { return reinterpret_cast<float*>(address); }
float from_python(float number) { return number; }
Operand from_python(const Strided& x) { return {from_python(std::get<0>(x)), std::get<1>(x), std::get<2>(x)}; }

const Kernels& kernels(const Team& team) {
  const std::string& set = std::get<0>(team);
#if defined(__x86_64__)
  if (set == "avx512" && __builtin_cpu_supports("avx512dq")) return avx512;
  if (set == "avx2" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return avx2;
#endif
  if (set == "baseline") return baseline;
  throw std::invalid_argument("this processor lacks the instruction set " + set);
}

template <bool kBackward, class... Operands>
void attention(Team team, Address scratch, Address spans, int64_t count, int heads, int head_size, float scale,
               Operands... operands) {
  attend(kernels(team), kBackward, {heads, head_size, scale, from_python(operands)...},
         reinterpret_cast<const Span*>(spans), count, std::get<1>(team), from_python(scratch));
}

template <auto kKernel, class... Fields>
void rows(Team team, int64_t count, int width, Fields... fields) {
  on_rows(kernels(team).*kKernel, {width, from_python(fields)...}, count, std::get<1>(team));
}

}  // namespace

// The last arguments of each function are the fields of its struct in kernels.h.
PYBIND11_MODULE(_cpu, module) {
  using A = Address;
  using S = Strided;
  const auto release = py::call_guard<py::gil_scoped_release>();
  module.attr("CHUNK_ROWS") = kChunkRows;
  module.def("scratch_floats", &scratch_floats);
  module.def("attention_forward", &attention<false, S, S, S, S, S>, release);
  module.def("attention_backward", &attention<true, S, S, S, S, S, S, S, S, S>, release);
  module.def("gelu_forward", &rows<&Kernels::gelu_forward, A, A, A>, release);
  module.def("gelu_backward", &rows<&Kernels::gelu_backward, A, A, A, A>, release);
  module.def("norm_forward", &rows<&Kernels::norm_forward, A, A, A, A, A, A, A, A, float>, release);
  module.def("norm_backward", &rows<&Kernels::norm_backward, A, A, A, A, A, A, A, A, A>, release);
}
