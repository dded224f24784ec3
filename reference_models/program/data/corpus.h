#pragma once

#include <lockstep/reference_models/features.h>

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "data/pairs.h"
#include "mel_statistics.h"

namespace lockstep::vocoder {

inline constexpr int64_t kMaxClipSeconds = 600;

struct CorpusOptions {
  /// Empty for the generated corpus.
  fs::path data{};
  /// Of a training example. Shorter clips are skipped.
  int64_t frames = 8;
  /// Negative for one clip in 16, and at most 64.
  int64_t held_out = -1;
  /// Whether to train on the mels that come with the recordings: beside them, or in `mel_data`.
  bool pairs = true;
  fs::path mel_data{};
  /// Up to this much audio is decoded at the start, to find every unusable clip. Of a larger
  /// corpus only the headers are read.
  double screen_seconds = 1800;
  /// Decoded clips are kept until they fill this.
  size_t cache_bytes = size_t{64} << 20;
};

/// Lets ranks divide the screening. `sum` adds a CPU tensor over all of them.
struct ScreeningTeam {
  int rank = 0;
  int size = 1;
  std::function<at::Tensor(const at::Tensor&)> sum = [](const at::Tensor& mine) { return mine; };
};

/// The usable clips of a data set, split for training and validation, and read on demand. Safe to
/// share among threads.
class Corpus {
 public:
  /// Logs the first unusable clips with their reasons. Throws UsageError if none is usable.
  Corpus(const CorpusOptions& options, const reference_models::ModelConfig& model, Log log,
         const ScreeningTeam& team = {});

  size_t training_size() const { return training_.size(); }
  size_t held_out_size() const { return held_out_.size(); }
  std::vector<std::string> held_out_names() const { return names_of(held_out_); }
  std::vector<std::string> skipped_names() const { return names_of(skipped_); }
  std::string summary() const { return summary_; }

  /// Differs between corpora whose clips differ in name, order or length, or in having a mel.
  uint64_t fingerprint() const { return fingerprint_; }

  /// The crop that `random` picks. A clip that turns out to be unusable is logged once and the next
  /// one stands in, so that the result does not depend on which rank asks.
  reference_models::Example training_example(size_t index, uint64_t random) const;

  /// The middle of a held-out clip; nothing, after logging why, if it turns out to be unusable.
  std::optional<reference_models::Example> held_out_example(size_t index, int64_t max_frames) const;

  /// The same of the clip that audio samples imitate: a held-out one, if there is any.
  std::optional<reference_models::Example> showcase(int64_t max_frames) const;
  std::string showcase_name() const { return list_.names[showcase_clip()]; }

  /// Of the middles of some training clips, spread over all.
  std::optional<MelStatistics> mel_statistics() const;

  /// How many clips this process found unusable only on reading them.
  size_t late_skips() const;

 private:
  struct Clip {
    at::Tensor audio;
    /// Only of a pair.
    at::Tensor mel;
  };

  std::vector<int64_t> screen(const ScreeningTeam& team);
  int64_t check_header(size_t clip, int64_t& resampled);
  std::vector<std::string> names_of(const std::vector<uint32_t>& clips) const;
  reference_models::Example crop(const Clip& clip, int64_t first, int64_t count) const;
  void split(const std::vector<int64_t>& lengths);
  size_t showcase_clip() const { return held_out_.empty() ? training_[0] : held_out_[0]; }
  void check_length(int64_t samples) const;
  double seconds_in(int64_t samples) const;
  Clip decode(size_t clip) const;
  std::optional<Clip> load(size_t clip) const;
  std::optional<reference_models::Example> middle(const std::optional<Clip>& clip,
                                                  int64_t max_frames) const;
  fs::path path_of(size_t clip) const { return list_.root / list_.names[clip]; }
  void log_skip(size_t clip, const std::string& reason) const;

  CorpusOptions options_;
  reference_models::MelFeatures features_;
  int64_t frame_multiple_;
  Log log_;
  ClipList list_;
  std::optional<Pairs> pairs_;
  /// 1 for each clip that has a mel of its own.
  std::vector<int64_t> paired_;
  std::vector<uint32_t> training_, held_out_, skipped_;
  uint64_t fingerprint_ = 0;
  std::string summary_;
  /// Some rank has decoded each clip, and has named its flaws.
  bool is_screened_ = false;

  mutable std::mutex mutex_;
  mutable std::map<size_t, Clip> cache_;
  mutable size_t cached_bytes_ = 0;
  mutable std::set<size_t> unusable_, warned_;
};

}  // namespace lockstep::vocoder
