#include "synthesis.h"

#include <algorithm>

#include "output/sound_writer.h"

namespace lockstep::vocoder {

int64_t synthesize_file(Sampling& sampling, MelSource& mel, const fs::path& out,
                        const SynthesisOptions& options) {
  SoundWriter file(out, sampling.config().audio.sample_rate);
  int64_t clipped = 0;
  sampling.run(mel, options, [&](const at::Tensor& piece) {
    clipped += (piece.abs() > 1).sum().item<int64_t>();
    file.write({piece.const_data_ptr<float>(), static_cast<size_t>(piece.numel())});
  });
  file.finish();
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
