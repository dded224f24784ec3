#pragma once

#include <memory>

#include "math/reduction.h"
#include "plan.h"

namespace lockstep::kernels {

/// Runs plans on one device, which also holds `status` and `out`. passes.h has the contracts.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void measure(const Plan& plan, const Decision& decision, Status* status) = 0;
  /// The same in two halves. The first writes a Partial for each of the plan's own chunks.
  virtual void measure_parts(const Plan& plan, Norm norm, Partial* sums) = 0;
  virtual void conclude(std::span<const Partial> sums, const Decision& decision,
                        Status* status) = 0;
  /// Writes the Squares of the plan's own chunks. update() reads those of whole parameters.
  virtual void probe(const Plan& plan, const Status* status, double clip_value, Squares* sums) = 0;
  virtual void update(const Plan& plan, const Status* status, double clip_value,
                      const Squares* sums) = 0;
  virtual void recode(const Plan& plan, const Recoding& plain) = 0;
  virtual void rescale(const Plan& plan, const Status* status, double clip_value) = 0;
  virtual void blend(const Plan& plan, const Blend& how) = 0;
  virtual void copy(const Plan& plan) = 0;
  /// These two write one value for each task.
  virtual void norms(const Plan& plan, double* out) = 0;
  virtual void checksums(const Plan& plan, std::uint64_t* out) = 0;
};

struct Loops;

/// Runs `loops` on LibTorch's intra-op threads.
std::unique_ptr<Backend> make_cpu_backend(const Loops& loops);

/// Throws UsageError in a build without CUDA.
std::unique_ptr<Backend> make_cuda_backend(int device_index);

}  // namespace lockstep::kernels
