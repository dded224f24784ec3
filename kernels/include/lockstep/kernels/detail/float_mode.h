#pragma once

#include <cstdint>

namespace lockstep::kernels {

/// While it lives, this thread rounds to nearest and takes subnormal fp32 and fp64 values for zero.
///
/// The mode belongs to the thread and any library may change it, so results would otherwise depend
/// on who computed them. Flushing is chosen because decaying moments pass through the subnormals,
/// where many processors are a hundred times slower.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  std::uint64_t saved_ = 0;
};

}  // namespace lockstep::kernels
