#include "reports/unused_report.h"

#include <lockstep/core/detail/text.h>
#include <lockstep/kernels/detail/cpu_reads.h>

#include "reports/name_patterns.h"

namespace lockstep::detail {

void UnusedReport::observe() {
  if (remaining_ == 0) return;
  seen_.resize(work_.parameters.size(), Seen::nothing);
  std::vector<std::size_t> doubtful;
  std::vector<at::Tensor> gradients;
  for (const std::size_t i : work_.layout.managed()) {
    if (!work_.gradients.slot(i).present() || seen_[i] == Seen::values) continue;
    doubtful.push_back(i);
    gradients.push_back(work_.layout.folds() ? work_.gradients.slot(i).part : work_.gradients[i]);
  }
  const auto own = kernels::read_zeros(gradients);
  std::vector<std::int64_t> zeros(own.begin(), own.end());
  if (work_.layout.folds()) channel_.reduce_numbers(zeros, ReduceOp::min);
  for (std::size_t k = 0; k < doubtful.size(); ++k) {
    seen_[doubtful[k]] = zeros[k] != 0 ? Seen::zeros : Seen::values;
  }
  if (--remaining_ == 0) report();
}

void UnusedReport::report() const {
  std::vector<std::string> without;
  std::vector<std::string> zeros;
  bool any = false;
  for (const std::size_t i : work_.layout.managed()) {
    const NamedTensor& parameter = work_.parameters[i];
    if (seen_[i] == Seen::values) {
      any = true;
    } else if (parameter.tensor.numel() > 0 && parameter.tensor.requires_grad()) {
      (seen_[i] == Seen::zeros ? zeros : without).push_back(parameter.name);
    }
  }
  if (!any) {
    throw TrainingError(c10::str(
        "no parameter got a non-zero gradient in the first ", steps_,
        " steps; check that the optimizer was built from this model's parameters, that the loss "
        "depends on them, and that zero_grad() is not called between backward and step. If "
        "that is intended, as in a warm-up, set report_unused_at = 0"));
  }
  if (channel_.rank() != 0) return;
  constexpr std::size_t kListed = 50;
  if (!without.empty()) {
    channel_.log(
        c10::str(without.size(), " parameters got no gradient in the first ", steps_,
                 " steps, and are not updated: ", list_names(name_patterns(without), kListed)));
  }
  if (!zeros.empty()) {
    channel_.log(c10::str(zeros.size(), " parameters got only zero gradients in the first ", steps_,
                          " steps: ", list_names(name_patterns(zeros), kListed)));
  }
}

}  // namespace lockstep::detail
