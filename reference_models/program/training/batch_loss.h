#pragma once

#include <lockstep/plugin/plugin.h>

namespace lockstep::vocoder {

/// The mean loss of a step's batch. Each share has a place of its own until all are added up, so
/// the result does not depend on which rank computed it. It never waits for the device.
class BatchLoss {
 public:
  BatchLoss(Plugin& plugin, int64_t batch_size) : plugin_(plugin), batch_size_(batch_size) {}

  /// Before each step() of the plugin, with the mean `loss` of this rank's `examples`. In a step's
  /// last micro-batch it is collective, and returns the batch's loss.
  at::Tensor add(const at::Tensor& loss, int64_t examples) {
    const World& world = plugin_.world();
    const int64_t parts = plugin_.shares() > 0 ? plugin_.shares() : world.size();
    if (!parts_.defined()) parts_ = loss.new_zeros({parts});
    if (const int64_t own = done_ + world.rank(); own < parts)
      parts_[own].add_(loss, static_cast<double>(examples) / static_cast<double>(batch_size_));
    done_ += world.size();
    if (done_ < parts) return {};
    done_ = 0;
    world.all_reduce(parts_);
    return std::exchange(parts_, {}).sum();
  }

 private:
  Plugin& plugin_;
  int64_t batch_size_;
  int64_t done_ = 0;
  at::Tensor parts_;
};

}  // namespace lockstep::vocoder
