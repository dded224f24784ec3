#include "training/replica.h"

#include <torch/utils.h>

namespace lockstep::vocoder {
namespace {

PluginOptions plugin_options(const Settings& settings, const reference_models::Vocoder& model,
                             bool quiet) {
  PluginOptions options{.opt_level = parse_opt_level(settings.opt_level),
                        .keep_fp32 = model.fp32_parameters(),
                        .shard_optimizer = settings.shard_optimizer,
                        .shard_gradients = settings.shard_gradients,
                        // The only buffer is the mark that initialisation sets.
                        .distributed = {.broadcast_buffers = settings.shares > 0},
                        .compact_masters = settings.compact_masters,
                        .compact_moments = settings.compact_moments,
                        .shares = settings.shares};
  if (settings.dtype != "auto" && options.opt_level != OptLevel::O0) {
    options.half_dtype = settings.dtype == "fp16" ? at::kHalf : at::kBFloat16;
  }
  if (settings.max_grad_norm > 0) options.max_grad_norm = settings.max_grad_norm;
  // A comparison reports on the replicas by itself.
  if (quiet) options.distributed.report_unused_at = options.distributed.checksum_every = 0;
  return options;
}

std::shared_ptr<reference_models::Vocoder> on_device(
    std::shared_ptr<reference_models::Vocoder> model, c10::Device device) {
  model->to(device);
  return model;
}

std::string with_commas(int64_t number) {
  std::string digits = std::to_string(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, 1, ',');
  return digits;
}

}  // namespace

std::shared_ptr<reference_models::Vocoder> seeded_model(const Settings& settings,
                                                        c10::Device device) {
  torch::manual_seed(settings.seed);
  return on_device(reference_models::make_vocoder(settings.shape), device);
}

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const Settings& settings,
                                                        const std::vector<at::Tensor>& parameters) {
  if (settings.optimizer == "rmsprop")
    return std::make_unique<torch::optim::RMSprop>(parameters, settings.lr);
  if (settings.optimizer == "adagrad")
    return std::make_unique<torch::optim::Adagrad>(parameters, settings.lr);
  if (settings.optimizer == "adam")
    return std::make_unique<torch::optim::Adam>(parameters, settings.lr);
  // A flow's last layers start at zero, where steps in proportion to their norm would leave them.
  return std::make_unique<optim::Lamb>(
      parameters, optim::LambOptions(settings.lr).weight_decay(0).min_weight_norm(1));
}

std::vector<std::pair<std::string, double>> StepTimes::per_step(int64_t steps) const {
  const double each = 1000 / static_cast<double>(steps);
  std::vector<std::pair<std::string, double>> phases{{"Waiting for data", data * each},
                                                     {"Forward", forward * each},
                                                     {"Backward, reduction", backward * each},
                                                     {"Update, logging", update * each}};
  if (output > 0) phases.emplace_back("Validation, saving", output * each);
  return phases;
}

Replica::Replica(const World& world, const Settings& settings, bool quiet,
                 std::shared_ptr<reference_models::Vocoder> start)
    : settings_(settings),
      model_(start ? on_device(std::move(start), world.device())
                   : seeded_model(settings, world.device())),
      optimizer_(make_optimizer(settings, model_->parameters())),
      plugin_(world, *model_, *optimizer_, plugin_options(settings, *model_, quiet)) {
  model_->recomputes = settings.recompute;
  if (!settings.capture) return;
  captured_ = plugin_.capture([this](const std::vector<at::Tensor>& batch) {
    return std::vector{model_->loss(batch[0], batch[1])};
  });
}

void Replica::initialize(const Batches& batches) {
  plugin_.initialize([&] {
    const at::NoGradGuard no_grad;
    const auto batch = stack(batches.for_initialization(), plugin_.world().device());
    model_->loss(batch.audio, batch.mel);
  });
}

at::Tensor Replica::backward(const Examples& share, StepTimes& times) {
  const auto device = plugin_.world().device();
  const int64_t total = std::ssize(share);
  const int64_t parts = std::min(settings_.accumulate, total);
  auto mean = at::zeros({}, at::TensorOptions(device).dtype(at::kDouble));
  Stopwatch watch;
  for (int64_t part = 0; part < parts; ++part) {
    const int64_t begin = total * part / parts;
    const int64_t count = total * (part + 1) / parts - begin;
    const auto batch = stack(std::span(share).subspan(begin, count), device);
    const BackwardOptions options{.samples = count, .sync = part + 1 == parts};
    at::Tensor loss;
    if (captured_) {
      loss = (*captured_)({batch.audio, batch.mel}, options)[0];
    } else {
      loss = plugin_.forward([&] { return model_->loss(batch.audio, batch.mel); });
      times.forward += watch.lap();
      plugin_.backward(loss, options);
    }
    mean.add_(loss.detach(), static_cast<double>(count) / static_cast<double>(total));
    times.backward += watch.lap();
  }
  return mean;
}

std::string Replica::description() const {
  int64_t parameters = 0;
  for (const auto& parameter : model_->parameters()) parameters += parameter.numel();
  const auto half = plugin_.half_dtype();
  return c10::str(settings_.model, " ", settings_.preset, ", ", with_commas(parameters),
                  " parameters, ", settings_.opt_level,
                  !half               ? " fp32"
                  : half == at::kHalf ? " fp16"
                                      : " bf16",
                  ", batch ", settings_.batch_size, " over ",
                  count_of(plugin_.world().size(), "rank"), " on ",
                  plugin_.world().device().is_cuda() ? "CUDA" : "the CPU");
}

}  // namespace lockstep::vocoder
