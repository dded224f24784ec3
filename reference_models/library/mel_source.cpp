#include "mel_source.h"

#include <lockstep/core/error.h>

#include <algorithm>

namespace lockstep::vocoder {

void MelSource::survey(reference_models::Architecture architecture) {
  constexpr int64_t kSurveyFrames = 4096;
  float lowest = std::numeric_limits<float>::max();
  float highest = -lowest;
  MelTally tally;
  for (int64_t first = 0; first < extent_.frames; first += kSurveyFrames) {
    const auto mel = read(first, std::min(kSurveyFrames, extent_.frames - first));
    if (!mel.isfinite().all().item<bool>()) throw UsageError("it holds NaN or infinity");
    lowest = std::min(lowest, mel.min().item<float>());
    highest = std::max(highest, mel.max().item<float>());
    tally.add(mel);
  }
  findings_.statistics = tally.statistics();
  const bool normalized = architecture == reference_models::Architecture::FloWaveNet;
  // With room for a predicted mel, which overshoots.
  if (normalized ? lowest < -0.5 || highest > 1.5 : lowest < -20 || lowest >= 0 || highest > 8) {
    throw UsageError("its values run from " + significant(lowest) + " to " + significant(highest) +
                     ", but " +
                     (normalized ? "FloWaveNet takes decibels scaled to between 0 and 1"
                                 : "WaveGlow takes log magnitudes, from -11.5 to about 2") +
                     "; docs/vocoder-files.md defines the features");
  }
}

}  // namespace lockstep::vocoder
