#include "verify.h"

#include <lockstep/plugin/safetensors.h>
#include <lockstep/reference_models/flowavenet.h>
#include <lockstep/reference_models/waveglow.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adam.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "weights.h"

namespace lockstep::vocoder {
namespace {

using reference_models::Architecture;
using reference_models::ModelConfig;

constexpr double kValueTolerance = 1e-5;
constexpr double kTensorTolerance = 1e-3;
constexpr size_t kTensorsNamed = 10;

/// The settings have the names that each model's authors use.
ModelConfig reference_model(const nlohmann::json& config) {
  if (config.contains("n_block")) {
    return {.mels = config.value("n_mels", 80),
            .flows = config.at("n_flow"),
            .layers = config.at("n_layer"),
            .width = config.value("width", 256),
            .blocks = config.at("n_block"),
            .split_every = config.at("block_per_split")};
  }
  const auto& coupling = config.at("WN_config");
  return {.architecture = Architecture::WaveGlow,
          .mels = config.at("n_mel_channels"),
          .flows = config.at("n_flows"),
          .layers = coupling.at("n_layers"),
          .width = coupling.at("n_channels"),
          .group = config.at("n_group"),
          .early_every = config.at("n_early_every"),
          .early_size = config.at("n_early_size"),
          .kernel = coupling.at("kernel_size")};
}

class Verifier {
 public:
  explicit Verifier(StateDict file) : tensors_(std::move(file.tensors)) {
    if (!file.values.contains("config")) {
      throw UsageError("it has no 'config' in its metadata, so it is not a model's reference file");
    }
    config_ = nlohmann::json::parse(file.values.at("config"));
    audio_ = signal(take("input/audio"));
    mel_ = take("input/mel");
  }

  std::vector<Check> run() {
    const ModelConfig config = reference_model(config_);
    if (config.architecture == Architecture::WaveGlow) {
      check_waveglow(config);
    } else {
      check_flowavenet(config);
    }
    // A value that was passed over would look as if it had been checked.
    if (const auto unknown = take_group("expect/"); !unknown.empty()) {
      throw UsageError("expect/" + unknown.begin()->first + " is not a value of this model");
    }
    return checks_;
  }

 private:
  static at::Tensor signal(const at::Tensor& tensor) {
    return tensor.dim() == 3 ? tensor.squeeze(1) : tensor;
  }

  at::Tensor take(const std::string& name) {
    const auto entry = tensors_.extract(name);
    if (!entry) throw UsageError("it has no tensor " + name);
    return entry.mapped();
  }

  Tensors take_group(const std::string& prefix) {
    Tensors group;
    for (auto entry = tensors_.lower_bound(prefix);
         entry != tensors_.end() && entry->first.starts_with(prefix);
         entry = tensors_.erase(entry)) {
      group[entry->first.substr(prefix.size())] = entry->second;
    }
    return group;
  }

  at::Tensor take_expected(const std::string& name, const at::Tensor& actual) {
    const auto expected = take("expect/" + name);
    if (expected.squeeze().sizes() != actual.squeeze().sizes()) {
      throw UsageError(c10::str("expect/", name, " has the shape ", expected.sizes(),
                                ", and the model gives ", actual.sizes()));
    }
    return expected.reshape(actual.sizes());
  }

  void check_absolute(const std::string& name, const at::Tensor& actual) {
    const auto difference = (actual - take_expected(name, actual)).abs().max();
    checks_.push_back({name, difference.item<double>(), kValueTolerance, "absolute"});
  }

  void check_relative(const std::string& name, const at::Tensor& actual) {
    checks_.push_back({name, relative_error(actual, take_expected(name, actual)), kValueTolerance,
                       "relative L2"});
  }

  void check_flowavenet(const ModelConfig& config) {
    reference_models::FloWaveNet model(config);
    assign_weights(model, take_group("weight/"));
    const auto terms = model.likelihood(audio_, mel_);
    check_absolute("log_p", terms.log_p);
    check_absolute("logdet", terms.logdet);
    check_gradients(model, -(terms.log_p + terms.logdet));
    if (tensors_.contains("expect/synthesis")) {
      const at::NoGradGuard no_grad;
      check_relative("synthesis", model.synthesize_as_published(mel_, signal(take("input/noise"))));
    }
    check_training(model);
  }

  void check_waveglow(const ModelConfig& config) {
    reference_models::WaveGlow model(config);
    assign_weights(model, take_group("weight/"));
    const auto encoding = model.encode(audio_, mel_);
    check_absolute("loss", encoding.loss);
    check_relative("z", encoding.z);
    check_gradients(model, encoding.loss);
    check_training(model);
  }

  void check_gradients(const reference_models::Vocoder& model, const at::Tensor& loss) {
    loss.backward();
    Tensors expected = take_group("grad/");
    RelativeError whole;
    std::vector<std::pair<std::string, RelativeError>> each;
    Check presence{"tensors with a gradient on one side only"};
    for (const auto& parameter : model.named_parameters()) {
      const auto entry = expected.extract(parameter.key());
      const at::Tensor wanted = entry ? entry.mapped() : at::Tensor();
      if (entry && wanted.sizes() != parameter->sizes()) {
        throw UsageError("grad/" + parameter.key() + " does not have its weight's shape");
      }
      whole.add(parameter->grad(), wanted);
      if (wanted.defined() != parameter->grad().defined()) {
        if (++presence.difference == 1) presence.remark = "first: " + parameter.key();
      } else {
        each.emplace_back(parameter.key(), RelativeError{}).second.add(parameter->grad(), wanted);
      }
    }
    if (!expected.empty()) throw UsageError("grad/" + expected.begin()->first + " has no weight");
    checks_.push_back({"whole gradient", whole.value(), kValueTolerance, "relative L2"});
    checks_.push_back(presence);
    check_each_gradient(each, whole.expected_norm());
  }

  void check_each_gradient(const std::vector<std::pair<std::string, RelativeError>>& each,
                           double whole_norm) {
    Check worst{"worst gradient tensor", 0, kTensorTolerance};
    std::vector<Check> failed;
    for (const auto& [name, error] : each) {
      // Some gradients are zero in exact arithmetic, such as that of a direction with one element.
      // Their rounding noise is held against a thousandth of the whole gradient.
      const bool vanishes = error.expected_norm() < 1e-9 * whole_norm;
      const Check check{"grad/" + name,
                        vanishes ? error.absolute() / (1e-3 * whole_norm) : error.value(),
                        kTensorTolerance};
      if (!check.passed() && failed.size() < kTensorsNamed) failed.push_back(check);
      if (std::isnan(check.difference) || check.difference > worst.difference) {
        worst.difference = check.difference;
        worst.remark = name;
      }
    }
    checks_.push_back(worst);
    checks_.insert(checks_.end(), failed.begin(), failed.end());
  }

  void check_training(reference_models::Vocoder& model) {
    if (!tensors_.contains("expect/losses") || tensors_["expect/losses"].numel() == 0) return;
    const double limit = config_.value("max_grad_norm", std::numeric_limits<double>::infinity());
    torch::optim::Adam optimizer(model.parameters(), 1e-3);
    std::vector<double> losses, norms;
    for (int64_t left = tensors_["expect/losses"].numel(); left > 0; --left) {
      optimizer.zero_grad();
      const auto loss = model.loss(audio_, mel_);
      loss.backward();
      losses.push_back(loss.item<double>());
      norms.push_back(torch::nn::utils::clip_grad_norm_(model.parameters(), limit));
      optimizer.step();
    }
    check_absolute("losses", at::tensor(losses));
    if (tensors_.contains("expect/grad_norms")) check_relative("grad_norms", at::tensor(norms));
  }

  Tensors tensors_;
  nlohmann::json config_;
  at::Tensor audio_, mel_;
  std::vector<Check> checks_;
};

}  // namespace

std::vector<Check> verify(const fs::path& file) {
  const std::string context = "cannot verify against " + file.string() + ": ";
  try {
    return Verifier(read_safetensors(file)).run();
  } catch (const CheckpointError& error) {
    throw UsageError(error.what());
  } catch (const UsageError& error) {
    throw UsageError(context + error.what());
  } catch (const nlohmann::json::exception& error) {
    throw UsageError(context + "its config is neither model's (" + error.what() + ")");
  }
}

}  // namespace lockstep::vocoder
