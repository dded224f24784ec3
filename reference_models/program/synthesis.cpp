#include "synthesis.h"

#include <algorithm>

#include "data/audio_file.h"
#include "random.h"

namespace lockstep::vocoder {
namespace {

int64_t round_up(int64_t value, int64_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// Each frame has its own stream, so that overlapping chunks see the same noise.
at::Tensor frame_noise(const SynthesisOptions& options, int64_t hop, int64_t begin, int64_t end) {
  auto noise = at::empty({1, (end - begin) * hop}, at::kFloat);
  float* next = noise.mutable_data_ptr<float>();
  for (int64_t frame = begin; frame < end; ++frame) {
    Random random(options.seed, frame);
    next = std::generate_n(
        next, hop, [&] { return static_cast<float>(options.temperature * random.normal()); });
  }
  return noise;
}

}  // namespace

double default_temperature(const reference_models::ModelConfig& model) {
  if (model.prior != reference_models::Prior::standard) return 1;
  return model.architecture == reference_models::Architecture::WaveGlow ? 0.6 : 0.8;
}

int64_t synthesize_wav(reference_models::Vocoder& model, MelSource& mel, const fs::path& out,
                       const SynthesisOptions& options) {
  const at::NoGradGuard no_grad;
  const auto device = model.parameters().front().device();
  const auto [frames, lead, samples] = mel.extent();
  const int64_t multiple = model.config().frame_multiple();
  const int64_t context = round_up(model.context_frames(), multiple);
  const int64_t chunk = round_up(options.chunk_frames, multiple);

  const int64_t hop = model.config().audio.hop;
  WavWriter wav(out, model.config().audio.sample_rate);
  int64_t clipped = 0;
  for (int64_t first = 0; first < frames; first += chunk) {
    const int64_t begin = std::max<int64_t>(first - context, 0);
    const int64_t end = std::min(first + chunk + context, round_up(frames, multiple));
    auto condition = mel.read(begin, std::min(end, frames) - begin).unsqueeze(0);
    if (end > frames) condition = at::replication_pad1d(condition, {0, end - frames});
    const auto audio =
        model.synthesize(condition.to(device), frame_noise(options, hop, begin, end).to(device));

    const int64_t from = std::max(first * hop, lead) - begin * hop;
    const int64_t to = std::min((first + chunk) * hop, lead + samples) - begin * hop;
    const auto kept = audio[0].slice(0, from, to).cpu().contiguous();
    if (!kept.isfinite().all().item<bool>()) {
      throw Error(c10::str("synthesis gave NaN or infinity from frame ", first,
                           " on; lower the temperature, or take another checkpoint"));
    }
    clipped += (kept.abs() > 1).sum().item<int64_t>();
    wav.write({kept.const_data_ptr<float>(), static_cast<size_t>(kept.numel())});
  }
  wav.finish();
  return clipped;
}

double mel_distance(MelSource& target, const fs::path& wav,
                    const reference_models::ModelConfig& model) {
  constexpr int64_t kPiece = 1024;
  const auto actual = open_recording(wav, model, /*scale=*/false);
  const int64_t frames = std::min(target.extent().frames, actual->extent().frames);
  double sum = 0;
  for (int64_t first = 0; first < frames; first += kPiece) {
    const int64_t count = std::min(kPiece, frames - first);
    sum += (actual->read(first, count) - target.read(first, count)).abs().sum().item<double>();
  }
  return sum * reference_models::MelFeatures(model).decibels_per_unit() /
         static_cast<double>(frames * model.mels);
}

}  // namespace lockstep::vocoder
