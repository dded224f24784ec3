#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <lockstep/ddp/detail/circumstances.h>
#include <torch/version.h>

#include <cstdlib>
#include <fstream>

#include "backend/backends.h"

namespace lockstep::detail {
namespace {

/// The matrix libraries choose their kernels by more than the instruction set.
std::string processor_name() {
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    if (line.starts_with("model name")) return line.substr(line.find(':') + 2) + " with ";
  }
  return "one with ";
}

}  // namespace

SharedSettings circumstances(c10::Device device) {
  static const std::string processor = processor_name() + at::get_cpu_capability();
  const at::Context& context = at::globalContext();
  const bool is_repeatable = context.deterministicAlgorithms() && !context.benchmarkCuDNN();
  SharedSettings all{{"the LibTorch version", TORCH_VERSION},
                     {"the kind of device", device.is_cuda() ? gpu_kind(device) : processor},
                     {"the choice of kernels", is_repeatable ? "deterministic" : "free"}};
  if (device.is_cpu()) all["the number of threads"] = std::to_string(at::get_num_threads());
  return all;
}

Scope pin_circumstances(c10::Device device) {
  at::Context& context = at::globalContext();
  const auto set = [&context, device](int threads, bool deterministic, bool warns, bool fills,
                                      bool benchmarks) {
    if (device.is_cpu()) at::set_num_threads(threads);
    context.setDeterministicAlgorithms(deterministic, warns);
    context.setDeterministicFillUninitializedMemory(fills);
    context.setBenchmarkCuDNN(benchmarks);
  };
  Scope undo(std::bind_front(set, at::get_num_threads(), context.deterministicAlgorithms(),
                             context.deterministicAlgorithmsWarnOnly(),
                             context.deterministicFillUninitializedMemory(),
                             context.benchmarkCuDNN()));
  // Older versions refuse deterministic products without it.
  if (device.is_cuda()) setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  set(1, true, false, false, false);
  return undo;
}

}  // namespace lockstep::detail
