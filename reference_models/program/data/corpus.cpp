#include "data/corpus.h"

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "data/audio_file.h"
#include "data/generated_speech.h"
#include "random.h"

namespace lockstep::vocoder {
namespace {

using reference_models::Example;

/// Below the smallest step of 16-bit audio.
constexpr double kSilentPeak = 2e-5;
constexpr int64_t kNamedSkips = 100;
constexpr size_t kMaxStandIns = 100;
constexpr size_t kStatisticsClips = 32;
constexpr int64_t kStatisticsFrames = 512;

ClipList generated_clips() {
  ClipList list{""};
  for (int64_t n = 0; n < kGeneratedClips; ++n) list.names.push_back(c10::str("generated-", n));
  return list;
}

void require_same_list(const ClipList& list, const ScreeningTeam& team, const fs::path& data) {
  uint64_t hash = 0;
  for (const std::string& name : list.names) hash = stable_hash(name, hash);
  const auto hashes = at::zeros({team.size}, at::kLong);
  hashes[team.rank] = static_cast<int64_t>(hash >> 1);
  const auto all = team.sum(hashes);
  for (int rank = 1; rank < team.size; ++rank) {
    if (!all[rank].equal(all[0])) {
      throw UsageError(c10::str("ranks 0 and ", rank, " find different files in ", data.string(),
                                "; give every machine the same data"));
    }
  }
}

}  // namespace

Corpus::Corpus(const CorpusOptions& options, const reference_models::ModelConfig& model, Log log,
               const ScreeningTeam& team)
    : options_(options),
      features_(model),
      frame_multiple_(model.frame_multiple()),
      log_(std::move(log)),
      list_(options.data.empty() ? generated_clips() : list_clips(options.data)) {
  if (team.rank == 0) std::ranges::for_each(list_.notes, log_);
  require_same_list(list_, team, options.data);
  if (!options.mel_data.empty() && (options.data.empty() || !options.pairs))
    throw UsageError("--mel-data needs recordings in --data, and --pairs left on");
  if (!options.data.empty() && options.pairs) pairs_.emplace(list_, options.mel_data, model);
  paired_.resize(list_.names.size());
  split(screen(team));
}

/// Returns the clip's length.
int64_t Corpus::check_header(size_t clip, int64_t& resampled) {
  const int64_t rate = features_.audio().sample_rate;
  const AudioReader reader(path_of(clip), rate);
  if (!reader.warning().empty()) log_(reader.warning());
  paired_[clip] = pairs_ && pairs_->has_mel(clip) ? 1 : 0;
  int64_t samples = reader.declared_samples();
  try {
    check_length(samples);
    if (paired_[clip] != 0) pairs_->check(clip, samples);
  } catch (const BadAudio&) {
    if (!reader.length_is_estimated()) throw;
    samples = decode(clip).audio.numel();
  }
  if (reader.file_rate() != rate) ++resampled;
  return samples;
}

/// Each clip's length in samples, or 0 where it is unusable.
std::vector<int64_t> Corpus::screen(const ScreeningTeam& team) {
  std::vector<int64_t> lengths(list_.names.size(), 1);
  const auto sum = [&](const std::vector<int64_t>& mine, std::vector<int64_t>& all) {
    std::copy_n(team.sum(at::tensor(mine)).const_data_ptr<int64_t>(), all.size(), all.begin());
  };
  int64_t skips = 0;
  const auto measure_usable = [&](const std::function<int64_t(size_t)>& measure) {
    std::vector<int64_t> mine(lengths.size());
    for (size_t clip = team.rank; clip < lengths.size(); clip += team.size) {
      try {
        if (lengths[clip] > 0) mine[clip] = measure(clip);
      } catch (const BadAudio& problem) {
        if (++skips <= kNamedSkips) log_skip(clip, problem.what());
        if (skips == kNamedSkips + 1)
          log_("more clips are skipped; the run's skipped.txt lists all");
      }
    }
    sum(mine, lengths);
  };

  if (!options_.data.empty()) {
    // A repeated clip could be on both sides of the split.
    std::unordered_set<std::string_view> seen;
    std::vector<bool> repeated;
    for (const std::string& name : list_.names) repeated.push_back(!seen.insert(name).second);
    int64_t resampled = 0;
    measure_usable([&](size_t clip) {
      if (repeated[clip]) throw BadAudio("it is listed more than once");
      return check_header(clip, resampled);
    });
    sum(paired_, paired_);
    resampled = team.sum(at::tensor(resampled)).item<int64_t>();
    if (resampled > 0 && team.rank == 0) {
      log_(c10::str("resampling ", count_of(resampled, "clip"), " to the model's ",
                    features_.audio().sample_rate,
                    " Hz; --sample-rate sets another rate for a new run"));
    }
  }
  if (seconds_in(std::reduce(lengths.begin(), lengths.end())) <= options_.screen_seconds) {
    measure_usable([&](size_t clip) { return decode(clip).audio.numel(); });
    is_screened_ = true;
  }
  return lengths;
}

void Corpus::split(const std::vector<int64_t>& lengths) {
  const std::string source =
      options_.data.empty() ? "the generated corpus" : options_.data.string();
  // Ranked by a hash of the name, so that the held-out clips are spread over the speakers and
  // stay the same when the files are moved, converted or listed in another order.
  std::vector<std::pair<uint64_t, uint32_t>> ranked;
  int64_t paired = 0;
  for (uint32_t clip = 0; clip < lengths.size(); ++clip) {
    if (lengths[clip] == 0) {
      skipped_.push_back(clip);
      continue;
    }
    paired += paired_[clip];
    const uint64_t hash = stable_hash(fs::path(list_.names[clip]).stem().native());
    ranked.emplace_back(hash, clip);
    fingerprint_ = Random(fingerprint_ ^ hash, lengths[clip])() + paired_[clip];
  }
  const int64_t usable = std::ssize(ranked);
  const int64_t skipped = std::ssize(skipped_);
  if (usable == 0) {
    throw UsageError("no clip in " + source + " is usable (" + std::to_string(skipped) +
                     " skipped, for the reasons above)");
  }
  const int64_t held_out = options_.held_out >= 0
                               ? options_.held_out
                               : std::min(std::clamp<int64_t>(usable / 16, 1, 64), usable - 1);
  if (held_out >= usable) {
    throw UsageError(c10::str("--held-out is ", held_out, ", but ", source, " has only ",
                              count_of(usable, "usable clip"), "; leave at least one to train on"));
  }
  std::ranges::sort(ranked);
  for (int64_t n = 0; n < usable; ++n) {
    (n < held_out ? held_out_ : training_).push_back(ranked[n].second);
  }
  std::ranges::sort(training_);

  const double minutes = seconds_in(std::reduce(lengths.begin(), lengths.end())) / 60;
  summary_ = c10::str(source, ": ", count_of(usable, "clip"), " (", fixed(minutes, 1), " min), ",
                      usable - held_out, " for training and ", held_out, " held out; ", skipped,
                      " skipped");
  if (paired > 0) summary_ += c10::str("; ", paired, " with mels of their own");
}

double Corpus::seconds_in(int64_t samples) const {
  return static_cast<double>(samples) / static_cast<double>(features_.audio().sample_rate);
}

void Corpus::check_length(int64_t samples) const {
  const auto& audio = features_.audio();
  const int64_t shortest = std::max((options_.frames - 1) * audio.hop, audio.fft_size);
  if (samples < shortest) {
    throw BadAudio(c10::str("it is too short: ", fixed(seconds_in(samples), 3), " s, and --frames ",
                            options_.frames, " needs ", fixed(seconds_in(shortest), 3), " s"));
  }
  if (samples > kMaxClipSeconds * audio.sample_rate) {
    throw BadAudio(
        c10::str("it is too long; split it into clips of at most ", kMaxClipSeconds, " s"));
  }
}

Corpus::Clip Corpus::decode(size_t clip) const {
  {
    const std::lock_guard lock(mutex_);
    if (const auto cached = cache_.find(clip); cached != cache_.end()) return cached->second;
  }
  const int64_t rate = features_.audio().sample_rate;
  std::vector<float> samples;
  if (options_.data.empty()) {
    samples = generate_speech(static_cast<int64_t>(clip), rate);
  } else {
    AudioReader reader(path_of(clip), rate);
    const std::string told = reader.warning();
    while (reader.read(samples) && std::ssize(samples) <= kMaxClipSeconds * rate) {
    }
    const std::lock_guard lock(mutex_);
    if (!is_screened_ && reader.warning() != told && warned_.insert(clip).second)
      log_(reader.warning());
  }
  check_length(std::ssize(samples));
  auto audio = at::from_blob(samples.data(), {std::ssize(samples)}, at::kFloat).clone();
  const auto [lowest, highest] = std::ranges::minmax(samples);
  if (highest - lowest < kSilentPeak) throw BadAudio("it is silent");
  const double peak = std::max(-lowest, highest);
  check_peak(peak, features_.gain(peak));
  Clip result{audio, paired_[clip] != 0 ? pairs_->read(clip, audio) : at::Tensor()};

  // Shuffled access gains nothing from eviction.
  const size_t bytes = audio.nbytes() + (result.mel.defined() ? result.mel.nbytes() : 0);
  const std::lock_guard lock(mutex_);
  if (cached_bytes_ + bytes <= options_.cache_bytes && cache_.emplace(clip, result).second)
    cached_bytes_ += bytes;
  return result;
}

Example Corpus::crop(const Clip& clip, int64_t first, int64_t count) const {
  Example example = features_.crop(clip.audio, first, count);
  if (clip.mel.defined()) example.mel = clip.mel.narrow(1, first, count).contiguous();
  return example;
}

std::optional<Corpus::Clip> Corpus::load(size_t clip) const {
  try {
    return decode(clip);
  } catch (const BadAudio& problem) {
    const std::lock_guard lock(mutex_);
    if (unusable_.insert(clip).second) log_skip(clip, problem.what());
    return std::nullopt;
  }
}

void Corpus::log_skip(size_t clip, const std::string& reason) const {
  log_("skipping " + path_of(clip).string() + ": " + reason);
}

Example Corpus::training_example(size_t index, uint64_t random) const {
  const size_t attempts = std::min(kMaxStandIns, training_.size());
  for (size_t n = 0; n < attempts; ++n) {
    if (const auto clip = load(training_[(index + n) % training_.size()])) {
      const int64_t starts = features_.audio().frames_in(clip->audio.numel()) - options_.frames + 1;
      return crop(*clip, Random(random).below(starts), options_.frames);
    }
  }
  throw UsageError(c10::str(attempts, " clips in a row in ", options_.data.string(),
                            " are unusable, for the reasons above"));
}

std::optional<Example> Corpus::held_out_example(size_t index, int64_t max_frames) const {
  return middle(load(held_out_[index]), max_frames);
}

std::vector<std::string> Corpus::names_of(const std::vector<uint32_t>& clips) const {
  std::vector<std::string> names;
  for (const size_t clip : clips) names.push_back(path_of(clip));
  return names;
}

std::optional<Example> Corpus::showcase(int64_t max_frames) const {
  return middle(load(showcase_clip()), max_frames);
}

std::optional<Example> Corpus::middle(const std::optional<Clip>& clip, int64_t max_frames) const {
  if (!clip) return std::nullopt;
  const int64_t frames = features_.audio().frames_in(clip->audio.numel());
  const int64_t count =
      std::max<int64_t>(std::min(frames, max_frames) / frame_multiple_, 1) * frame_multiple_;
  return crop(*clip, (frames - count) / 2, count);
}

std::optional<MelStatistics> Corpus::mel_statistics() const {
  MelTally tally;
  const size_t count = std::min(kStatisticsClips, training_.size());
  for (size_t n = 0; n < count; ++n) {
    try {
      tally.add(middle(decode(training_[n * training_.size() / count]), kStatisticsFrames)->mel);
    } catch (const BadAudio&) {
      continue;  // The rank that draws it names it.
    }
  }
  return tally.statistics();
}

size_t Corpus::late_skips() const {
  const std::lock_guard lock(mutex_);
  return unusable_.size();
}

}  // namespace lockstep::vocoder
