#include "training/stock.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/utils/clip_grad.h>

#include "training/replica.h"

namespace lockstep::vocoder {

StockTrainer::StockTrainer(const Settings& settings, const Batches& batches, c10::Device device)
    : device_(device),
      max_grad_norm_(settings.max_grad_norm > 0 ? settings.max_grad_norm
                                                : std::numeric_limits<double>::infinity()),
      model_(seeded_model(settings, device)),
      parameters_(model_->parameters()),
      optimizer_(parameters_, settings.lr) {
  const at::NoGradGuard no_grad;
  const auto first = stack(batches.global(1), device);
  model_->loss(first.audio, first.mel);
}

double StockTrainer::backward(const Examples& batch) {
  optimizer_.zero_grad();
  const auto joined = stack(batch, device_);
  const auto loss = model_->loss(joined.audio, joined.mel);
  loss.backward();
  return loss.item<double>();
}

void StockTrainer::set_weights(const std::vector<at::Tensor>& weights) {
  const at::NoGradGuard no_grad;
  for (size_t n = 0; n < parameters_.size(); ++n) parameters_[n].copy_(weights[n]);
}

void StockTrainer::set_gradients(const Gradients& gradients) {
  for (size_t n = 0; n < parameters_.size(); ++n) parameters_[n].mutable_grad() = gradients[n];
}

double StockTrainer::step() {
  const double norm = torch::nn::utils::clip_grad_norm_(parameters_, max_grad_norm_);
  optimizer_.step();
  return norm;
}

Gradients stock_gradients(const Settings& settings, const std::vector<at::Tensor>& weights,
                          const Examples& batch, std::optional<at::ScalarType> autocast,
                          double loss_scale) {
  const auto device = weights.front().device();
  const auto model = seeded_model(settings, device);
  model->mark_initialized();
  const auto parameters = model->parameters();
  for (size_t n = 0; n < parameters.size(); ++n) parameters[n].set_data(weights[n].detach());

  const auto joined = stack(batch, device);
  const auto loss = [&] {
    const auto off =
        c10::make_scope_exit([&] { at::autocast::set_autocast_enabled(device.type(), false); });
    at::autocast::set_autocast_enabled(device.type(), autocast.has_value());
    if (autocast) at::autocast::set_autocast_dtype(device.type(), *autocast);
    return model->loss(joined.audio, joined.mel);
  }();

  for (double scale = loss_scale;; scale /= 2) {
    Gradients gradients =
        torch::autograd::grad({loss * scale}, parameters, {}, /*retain_graph=*/scale > 1,
                              /*create_graph=*/false, /*allow_unused=*/true);
    bool finite = true;
    for (at::Tensor& gradient : gradients) {
      if (!gradient.defined()) continue;
      gradient = gradient.to(at::kFloat) / scale;
      finite = finite && gradient.isfinite().all().item<bool>();
    }
    if (finite || scale <= 1) return gradients;
  }
}

}  // namespace lockstep::vocoder
