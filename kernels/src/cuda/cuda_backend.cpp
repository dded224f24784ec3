#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <lockstep/core/detail/pinned.h>

#include <algorithm>
#include <vector>

#include "backend.h"
#include "cuda/launch.h"

namespace lockstep::kernels {
namespace {

/// One call's hold on the device: its guard, its copy of the plan and its scratch memory.
///
/// All of that memory is released before the kernels have run, which LibTorch's allocators make
/// safe. Device memory is reused only by later work on the stream that it was allocated on, and
/// pinned memory only after the event that a non-blocking copy records.
class Submission {
 public:
  Submission(c10::Device device, const Plan& plan)
      : guard_(device),
        queue_{c10::cuda::getCurrentCUDAStream(device.index()).stream(),
               [this](std::size_t bytes) { return allocate(bytes).data_ptr(); }},
        table_(upload(plan)) {}

  const Queue& queue() const { return queue_; }
  Table table() const { return table_; }

 private:
  at::Tensor allocate(std::size_t bytes) {
    const auto options = at::device(guard_.current_device()).dtype(at::kByte);
    return memory_.emplace_back(at::empty({static_cast<std::int64_t>(bytes)}, options));
  }

  /// The recipes follow the tasks, in one copy.
  Table upload(const Plan& plan) {
    const auto tasks = std::as_bytes(plan.tasks());
    const auto recipes = std::as_bytes(plan.recipes());
    if (tasks.empty()) return {};
    // Otherwise recompute() takes these addresses for values of the model.
    const c10::NoGradGuard no_part_of_a_graph;
    const at::Tensor rows = allocate(tasks.size() + recipes.size());
    const at::Tensor staged = detail::pinned_for(rows.device(), rows.sizes(), at::kByte);
    std::ranges::copy(recipes,
                      std::ranges::copy(tasks, static_cast<std::byte*>(staged.data_ptr())).out);
    const auto* first =
        static_cast<const Task*>(rows.copy_(staged, /*non_blocking=*/true).data_ptr());
    return {first,
            std::ssize(plan.tasks()),
            plan.chunks(),
            plan.elements(),
            reinterpret_cast<const Recipe*>(first + plan.tasks().size()),
            plan.variants()};
  }

  c10::cuda::CUDAGuard guard_;
  std::vector<at::Tensor> memory_;
  Queue queue_;
  Table table_;
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(c10::Device device) : device_(device) {}

  void measure(const Plan& plan, const Decision& decision, Status* status) override {
    submit(plan, launch_measure, decision, status);
  }
  void measure_parts(const Plan& plan, Norm norm, Partial* sums) override {
    submit(plan, launch_measure_parts, norm, sums);
  }
  void conclude(std::span<const Partial> sums, const Decision& decision, Status* status) override {
    const Submission submission(device_, Plan());
    launch_decision(submission.queue(), sums.data(), std::ssize(sums), decision, status);
  }
  void probe(const Plan& plan, const Status* status, double clip_value, Squares* sums) override {
    submit(plan, launch_probe, status, clip_value, sums);
  }
  void update(const Plan& plan, const Status* status, double clip_value,
              const Squares* sums) override {
    submit(plan, launch_update, status, clip_value, sums);
  }
  void recode(const Plan& plan, const Recoding& plain) override {
    submit(plan, launch_recode, plain);
  }
  void rescale(const Plan& plan, const Status* status, double clip_value) override {
    submit(plan, launch_rescale, status, clip_value);
  }
  void blend(const Plan& plan, const Blend& how) override { submit(plan, launch_blend, how); }
  void copy(const Plan& plan) override { submit(plan, launch_copy); }
  void norms(const Plan& plan, double* out) override { submit(plan, launch_norms, out); }
  void checksums(const Plan& plan, std::uint64_t* out) override {
    submit(plan, launch_checksums, out);
  }

 private:
  template <class Launcher, class... Arguments>
  void submit(const Plan& plan, Launcher launcher, const Arguments&... arguments) const {
    Submission submission(device_, plan);
    launcher(submission.queue(), submission.table(), arguments...);
  }

  c10::Device device_;
};

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(int device_index) {
  return std::make_unique<CudaBackend>(
      c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(device_index)));
}

}  // namespace lockstep::kernels
