#include "weights.h"

#include <lockstep/core/error.h>

#include <algorithm>
#include <array>

namespace lockstep::vocoder {
namespace {

using reference_models::Architecture;
using reference_models::ModelConfig;

constexpr std::array kConvolutionParts{".weight_g", ".weight_v", ".weight", ".bias"};

/// Reads a model's shape off its weights.
class WeightShapes {
 public:
  explicit WeightShapes(const Tensors& weights) : weights_(&weights) {}

  bool has(const std::string& prefix) const {
    const auto next = weights_->lower_bound(prefix);
    return next != weights_->end() && next->first.starts_with(prefix);
  }

  /// How many numbered children `list` has.
  int64_t count(const std::string& list) const {
    int64_t n = 0;
    while (has(c10::str(list, ".", n, "."))) ++n;
    return n;
  }

  int64_t size(const std::string& convolution, int64_t dimension) const {
    for (const char* name : {".weight_v", ".weight"}) {
      const auto found = weights_->find(convolution + name);
      if (found != weights_->end() && found->second.dim() == 3) {
        return found->second.size(dimension);
      }
    }
    throw UsageError("the convolution " + convolution + " is missing");
  }

 private:
  const Tensors* weights_;
};

ModelConfig infer_flowavenet(const WeightShapes& shapes) {
  const std::string layers = "blocks.0.flows.0.coupling.net.res_blocks";
  ModelConfig config{.mels = shapes.size(layers + ".0.filter_conv_c", 1),
                     .flows = shapes.count("blocks.0.flows"),
                     .layers = shapes.count(layers),
                     .width = shapes.size(layers + ".0.filter_conv_c", 0),
                     .blocks = shapes.count("blocks"),
                     .split_every = 1};
  while (config.split_every < config.blocks &&
         !shapes.has(c10::str("blocks.", config.split_every - 1, ".prior."))) {
    ++config.split_every;
  }
  return config;
}

ModelConfig infer_waveglow(const WeightShapes& shapes) {
  ModelConfig config{.architecture = Architecture::WaveGlow,
                     .mels = shapes.size("WN.0.cond_layer", 1),
                     .flows = shapes.count("WN"),
                     .layers = shapes.count("WN.0.in_layers"),
                     .width = shapes.size("WN.0.start", 0),
                     .group = shapes.size("convinv.0.conv", 0),
                     .early_every = shapes.count("WN"),
                     .kernel = shapes.size("WN.0.in_layers.0", 2)};
  if (shapes.has("upsample.")) {
    config.mels = shapes.size("upsample", 0);
  } else {
    config.upsampling = reference_models::Upsampling::fixed;
  }
  for (int64_t k = 1; k < config.flows; ++k) {
    if (const auto left = config.group - shapes.size(c10::str("convinv.", k, ".conv"), 0)) {
      config.early_every = k;
      config.early_size = left;
      break;
    }
  }
  return config;
}

/// Where weight normalisation was folded into `weight`, g = |weight| and v = weight give it back.
void unfold_weight_norm(const std::string& parameter, Tensors& weights) {
  if (!parameter.ends_with(".weight_g") || weights.contains(parameter)) return;
  const std::string plain = parameter.substr(0, parameter.size() - 2);
  if (const auto folded = weights.extract(plain); folded && folded.mapped().dim() > 1) {
    weights[parameter] = at::norm_except_dim(folded.mapped().to(at::kFloat), 2, 0);
    weights[plain + "_v"] = folded.mapped();
  }
}

/// Where all of the convolutions `parts` exist, they become the rows of `whole`. Weight
/// normalisation goes row by row, so no value changes.
void join_rows(const std::vector<std::string>& parts, const std::string& whole, Tensors& weights) {
  for (const char* name : kConvolutionParts) {
    const auto is_there = [&](const std::string& part) { return weights.contains(part + name); };
    if (parts.empty() || !std::ranges::all_of(parts, is_there)) continue;
    std::vector<at::Tensor> rows;
    for (const std::string& part : parts) {
      rows.push_back(weights.extract(part + name).mapped());
      if (rows.back().dim() == 0 || rows.back().sizes() != rows[0].sizes()) {
        throw UsageError(c10::str("the weight ", part, name, " has the shape ", rows.back().sizes(),
                                  ", which does not fit the others of its flow"));
      }
    }
    if (!weights.emplace(whole + name, at::cat(rows)).second)
      throw UsageError(whole + name + " is there twice, in two of WaveGlow's layouts");
  }
}

/// NVIDIA's files may have a `cond_layers.N` for each layer, and `res_layers.N` apart from
/// `skip_layers.N`.
void join_waveglows_layers(Tensors& weights) {
  const WeightShapes shapes(weights);
  for (int64_t k = 0, flows = shapes.count("WN"); k < flows; ++k) {
    const auto layer = [k](const char* list, int64_t n) {
      return c10::str("WN.", k, ".", list, ".", n);
    };
    const int64_t layers = shapes.count(c10::str("WN.", k, ".in_layers"));
    std::vector<std::string> conditions;
    for (int64_t n = 0; n < layers; ++n) {
      conditions.push_back(layer("cond_layers", n));
      std::vector parts{layer("skip_layers", n)};
      if (n + 1 < layers) parts.insert(parts.begin(), layer("res_layers", n));
      join_rows(parts, layer("res_skip_layers", n), weights);
    }
    join_rows(conditions, c10::str("WN.", k, ".cond_layer"), weights);
    // Nothing reads the last layer's residual.
    for (const char* name : kConvolutionParts)
      weights.erase(layer("res_layers", layers - 1) + name);
  }
}

}  // namespace

Tensors with_plain_names(const Tensors& weights) {
  Tensors renamed;
  for (const auto& [wrapped, tensor] : weights) {
    std::string name = wrapped;
    // Apex's network_to_half() makes the model the second of a Sequential.
    while (name.starts_with("module.") || name.starts_with("_orig_mod.") ||
           name.starts_with("1.")) {
      name.erase(0, name.find('.') + 1);
    }
    if (const size_t at = name.find("parametrizations.weight.original"); at != std::string::npos) {
      name = name.substr(0, at) + (name.ends_with('0') ? "weight_g" : "weight_v");
    }
    if (!renamed.emplace(name, tensor).second) throw UsageError(name + " is there twice");
  }
  join_waveglows_layers(renamed);
  return renamed;
}

ModelConfig infer_model(const Tensors& weights) {
  const WeightShapes shapes(weights);
  if (shapes.has("blocks.0.flows.")) return infer_flowavenet(shapes);
  if (shapes.has("WN.0.")) return infer_waveglow(shapes);
  throw UsageError(
      "it holds the weights of neither FloWaveNet (blocks.0.flows...) nor WaveGlow "
      "(WN.0...)" +
      (weights.empty() ? "" : "; its first tensor is " + weights.begin()->first));
}

void assign_weights(reference_models::Vocoder& model, Tensors weights) {
  const at::NoGradGuard no_grad;
  for (const auto& parameter : model.named_parameters()) {
    const std::string& name = parameter.key();
    unfold_weight_norm(name, weights);
    const auto given = weights.extract(name);
    if (!given) throw UsageError("the weight " + name + " is missing");
    if (given.mapped().sizes() != parameter->sizes() || !given.mapped().is_floating_point()) {
      throw UsageError(c10::str(
          "the weight ", name, " is ", given.mapped().scalar_type(), " ", given.mapped().sizes(),
          ", and the model needs floats of shape ", parameter->sizes(),
          name.starts_with("upsample") ? c10::str(" for a hop of ", model.config().audio.hop)
                                       : ""));
    }
    if (!parameter->copy_(given.mapped()).isfinite().all().item<bool>()) {
      throw UsageError("the weight " + name + " holds NaN or infinity");
    }
  }
  for (const auto& buffer : model.named_buffers()) weights.erase(buffer.key());
  if (!weights.empty()) throw UsageError("the model has no weight " + weights.begin()->first);
  model.mark_initialized();
}

}  // namespace lockstep::vocoder
