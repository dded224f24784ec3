#include "training/step_lines.h"

#include <nlohmann/json.hpp>

namespace lockstep::vocoder {

StepLines::StepLines(Plugin& plugin, std::function<void(const std::string&)> sink)
    : plugin_(plugin), sink_(std::move(sink)) {
  hooks_.add(plugin.before_step([this] {
    loss_ = std::move(next_loss_);
    rate_ = plugin_.optimizers()[0].get().param_groups()[0].options().get_lr();
  }));
  const auto on_result = [this](const StepResult& result) { write(result); };
  hooks_.add(plugin.on_update(on_result, Timing::late));
  hooks_.add(plugin.on_overflow(on_result, Timing::late));
}

void StepLines::record_loss(const at::Tensor& loss) {
  next_loss_ = std::make_unique<detail::CpuCopy>(loss);
}

void StepLines::write(const StepResult& result) {
  last_ = nlohmann::ordered_json{{"step", result.step()},
                                 {"loss", *loss_->get().const_data_ptr<double>()},
                                 {"lr", rate_},
                                 {"grad_norm", result.grad_norm()},
                                 {"loss_scale", result.loss_scale()},
                                 {"skipped", result.skipped()}}
              .dump();
  if (plugin_.world().is_main()) sink_(last_);
}

}  // namespace lockstep::vocoder
