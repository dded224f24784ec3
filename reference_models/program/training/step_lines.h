#pragma once

#include <lockstep/core/detail/cpu_copy.h>
#include <lockstep/lockstep.h>

namespace lockstep::vocoder {

/// Makes each step's line for the log, on every rank. The loss is averaged before the step, so a
/// survivor that saves the step also has its line. It never makes a step wait for the device.
class StepLines {
 public:
  StepLines(Plugin& plugin, std::function<void(const std::string&)> sink);

  /// The batch's, before the step.
  void record_loss(const at::Tensor& loss);
  /// Of the last step whose result is known.
  const std::string& last() const { return last_; }

 private:
  void write(const StepResult& result);

  Plugin& plugin_;
  std::function<void(const std::string&)> sink_;
  std::unique_ptr<detail::CpuCopy> next_loss_, loss_;
  double rate_ = 0;
  std::string last_;
  detail::OwnedHooks hooks_;
};

}  // namespace lockstep::vocoder
