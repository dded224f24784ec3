// Workloads that only stream through memory.

#include <ATen/Functions.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/passes.h>

#include "worker/workload.h"

namespace lockstep::benchmarks {
namespace {

/// On the same kind of pages as the plugin's own buffers.
class Bandwidth final : public Workload {
 public:
  explicit Bandwidth(const Job& job)
      : a_(kernels::flat_zeros(job.elements, job.device)),
        b_(kernels::flat_zeros(job.elements, job.device).fill_(1)) {}

  Sample sample() override {
    const double start = now(a_.device());
    Sample rates{{"sum", rate(1, [&] { a_.sum(); })},
                 {"copy", rate(2, [&] { a_.copy_(b_); })},
                 {"scale", rate(2, [&] { b_.mul_(-1); })},
                 {"add", rate(3, [&] { a_.add_(b_); })}};
    rates["seconds"] = now() - start;
    return rates;
  }

 private:
  /// `accesses` counts the reads and writes of each element.
  double rate(int accesses, const std::function<void()>& loop) const {
    const double start = now(a_.device());
    loop();
    return static_cast<double>(accesses * a_.nbytes()) / (now(a_.device()) - start);
  }

  at::Tensor a_;
  at::Tensor b_;
};

class Checksums final : public Workload {
 public:
  explicit Checksums(const Job& job)
      : device_(job.device), weights_(make_model(job)->parameters()) {}

  Sample sample() override {
    const double start = now(device_);
    kernels::checksums(weights_, device_);
    return {{"seconds", now(device_) - start}};
  }

 private:
  c10::Device device_;
  std::vector<at::Tensor> weights_;
};

}  // namespace

std::unique_ptr<Workload> make_bandwidth(const Job& job) {
  return std::make_unique<Bandwidth>(job);
}

std::unique_ptr<Workload> make_checksums(const Job& job) {
  return std::make_unique<Checksums>(job);
}

}  // namespace lockstep::benchmarks
