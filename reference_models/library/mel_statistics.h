#pragma once

#include <lockstep/reference_models/vocoder.h>

#include <optional>

#include "values.h"

namespace lockstep::vocoder {

/// The level and the spread of a mel's values, which tell one scale from another.
struct MelStatistics {
  double mean = 0, deviation = 0;

  /// As stored beside weights. Nothing if `stored` has none; throws UsageError for a bad number.
  static std::optional<MelStatistics> from(const OptionValues& stored);
  OptionValues stored() const;
};

/// Gathers the statistics of mels that come in pieces.
class MelTally {
 public:
  /// Takes [mels, frames]. A frame of equal values is padding or digital silence, and is left out.
  void add(const at::Tensor& mel);
  /// Nothing if no frame counted.
  std::optional<MelStatistics> statistics() const;

 private:
  double count_ = 0, sum_ = 0, squares_ = 0;
};

/// Why `given` seems to be on another scale than the model's, or nothing. Where the mels that it
/// was `trained` on are unknown, those of speech at a usual level stand in.
std::optional<std::string> scale_doubt(const std::optional<MelStatistics>& given,
                                       const std::optional<MelStatistics>& trained,
                                       reference_models::Architecture architecture);

}  // namespace lockstep::vocoder
