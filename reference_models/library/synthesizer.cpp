#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <lockstep/reference_models/features.h>
#include <lockstep/vocoder.h>
#include <torch/cuda.h>

#include <iostream>
#include <mutex>

#include "sampling.h"
#include "saved_model.h"

namespace lockstep::vocoder {
namespace {

/// The application's own modes must not change a result, or what the model keeps between calls.
struct PlainModes {
  c10::InferenceMode ordinary{false};
  at::NoGradGuard no_grad;
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

at::Tensor as_floats(const at::Tensor& given, const char* what) {
  if (!given.defined() || !given.is_floating_point())
    throw UsageError(c10::str("the ", what, " is no tensor of floating-point numbers"));
  return given.to(at::kCPU, at::kFloat);
}

}  // namespace

struct Synthesizer::Impl {
  Log log;
  SavedModel saved;
  reference_models::MelFeatures features{saved.model->config()};
  Sampling sampling{*saved.model};
  std::mutex mutex{};
};

Synthesizer::Synthesizer(const fs::path& weights, const ModelOptions& options) {
  const auto gpus = options.device.is_cuda() ? static_cast<int>(torch::cuda::device_count()) : 0;
  if (!options.device.is_cpu() && std::max<int>(options.device.index(), 0) >= gpus)
    throw UsageError("there is no usable device " + options.device.str() + "; choose another");
  const PlainModes plain;
  const Log log = options.log ? options.log : [](const std::string& line) {
    std::cerr << "lockstep: " + line + '\n';
  };
  impl_.reset(new Impl{log, load_model({weights, options.best, options.average}, log)});
  impl_->saved.model->to(options.device);
}

int64_t Synthesizer::sample_rate() const {
  return impl_->features.audio().sample_rate;
}

at::Tensor Synthesizer::mel(const at::Tensor& audio) const {
  const PlainModes plain;
  const at::Tensor samples = as_floats(audio, "audio");
  at::Tensor mel = impl_->features(samples).mel;
  const auto peak = samples.abs().max().item<double>();
  if (!(peak * impl_->features.gain(peak) <= reference_models::kLoudestPeak))
    throw UsageError(c10::str("the audio has a peak of ", peak, "; give samples from -1 to 1"));
  return mel;
}

at::Tensor Synthesizer::synthesize(const at::Tensor& mel, const SynthesisOptions& options) const {
  const PlainModes plain;
  const auto& shape = impl_->saved.model->config();
  at::Tensor values = as_floats(mel, "mel");
  if (values.dim() == 3) values = values.squeeze(0);
  if (values.dim() != 2 || values.size(0) != shape.mels || values.size(1) == 0) {
    throw UsageError(c10::str("the mel has the shape ", mel.sizes(), "; give [", shape.mels,
                              ", frames], with at least one frame"));
  }
  TensorMel source(values, shape.audio.hop);
  try {
    source.survey(shape.architecture);
  } catch (const UsageError& problem) {
    throw UsageError(c10::str("cannot use the mel: ", problem.what()));
  }
  const std::lock_guard lock(impl_->mutex);
  if (const auto doubt =
          scale_doubt(source.findings().statistics, impl_->saved.statistics, shape.architecture))
    impl_->log("this mel is doubtful: " + *doubt);
  std::vector<at::Tensor> pieces;
  impl_->sampling.run(source, options, [&](const at::Tensor& piece) { pieces.push_back(piece); });
  return at::cat(pieces);
}

}  // namespace lockstep::vocoder
