#pragma once

// An acoustic model's own mels, each paired with the recording that it was to imitate.

#include <lockstep/reference_models/features.h>

#include "data/clip_list.h"

namespace lockstep::vocoder {

class Pairs {
 public:
  /// Without a `folder`, a clip's mel lies beside it. Throws UsageError if the folder cannot be
  /// read, or if two clips would have one mel in it. `clips` must outlive this.
  Pairs(const ClipList& clips, fs::path folder, const reference_models::ModelConfig& model);

  /// Whether the clip has a mel. With a folder it must. Throws BadAudio, as do the others.
  bool has_mel(size_t clip) const;

  /// Checks the mel's header against a recording of so many samples.
  void check(size_t clip, int64_t samples) const;

  /// With exactly as many frames as the mel that `audio` has by itself.
  at::Tensor read(size_t clip, const at::Tensor& audio) const;

 private:
  /// Empty if there is none.
  fs::path find(size_t clip) const;
  /// Without `audio`, it only checks.
  at::Tensor open(size_t clip, int64_t samples, const at::Tensor& audio) const;

  const ClipList* clips_;
  fs::path folder_;
  reference_models::ModelConfig model_;
};

}  // namespace lockstep::vocoder
