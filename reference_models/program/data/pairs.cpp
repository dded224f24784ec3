#include "data/pairs.h"

#include <unordered_map>

#include "data/audio_file.h"
#include "data/mel_files.h"

namespace lockstep::vocoder {
namespace {

/// For a.wav that is a.npy, or a.wav.npy.
fs::path mel_named_after(const fs::path& recording) {
  for (const fs::path& mel :
       {fs::path(recording) += ".npy", fs::path(recording).replace_extension(".npy")}) {
    // A link that leads nowhere is a mel that cannot be read.
    if (std::error_code error; fs::exists(fs::symlink_status(mel, error))) return mel;
  }
  return {};
}

}  // namespace

Pairs::Pairs(const ClipList& clips, fs::path folder, const reference_models::ModelConfig& model)
    : clips_(&clips), folder_(std::move(folder)), model_(model) {
  if (folder_.empty()) return;
  if (std::error_code error; !fs::is_directory(folder_, error))
    throw UsageError("--mel-data " + folder_.string() + " is no folder");
  std::unordered_map<std::string, size_t> owners;
  for (size_t clip = 0; clip < clips.names.size(); ++clip) {
    const fs::path mel = find(clip);
    const std::string& owner = clips.names[owners.emplace(mel, clip).first->second];
    if (mel.empty() || owner == clips.names[clip]) continue;
    throw UsageError(c10::str(mel.string(), " could be the mel of ", owner, " or of ",
                              clips.names[clip], "; give each its own, under the same folders"));
  }
}

fs::path Pairs::find(size_t clip) const {
  const fs::path name = clips_->names[clip];
  if (folder_.empty()) return mel_named_after(clips_->root / name);
  // The mels may have all of the recordings' folders, or only the last ones, or none.
  const fs::path relative = name.relative_path();
  for (auto first = relative.begin(); first != relative.end(); ++first) {
    if (*first == "..") continue;
    fs::path place = folder_;
    for (auto part = first; part != relative.end(); ++part) place /= *part;
    if (fs::path mel = mel_named_after(place); !mel.empty()) return mel;
  }
  return {};
}

bool Pairs::has_mel(size_t clip) const {
  if (!find(clip).empty()) return true;
  if (folder_.empty()) return false;
  throw BadAudio("it has no .npy file of its name in " + folder_.string());
}

void Pairs::check(size_t clip, int64_t samples) const {
  open(clip, samples, {});
}

at::Tensor Pairs::read(size_t clip, const at::Tensor& audio) const {
  return open(clip, audio.numel(), audio);
}

at::Tensor Pairs::open(size_t clip, int64_t samples, const at::Tensor& audio) const {
  const fs::path path = find(clip);
  if (path.empty()) throw BadAudio("its mel is gone");
  try {
    const auto source = open_npy(path, model_, MelLayout::bands_first);
    const int64_t frames = source->extent().frames;
    const int64_t wanted = model_.audio.frames_in(samples);
    // Programs differ in whether the last, partial hop gets a frame.
    if (std::abs(frames - wanted) > 1) {
      throw UsageError(c10::str("it has ", frames, " frames, and the recording ", wanted,
                                " at --sample-rate ", model_.audio.sample_rate, " and --hop ",
                                model_.audio.hop, ". Make it with those, from the untrimmed ",
                                "recording and with teacher forcing"));
    }
    if (!audio.defined()) return {};
    source->survey(model_.architecture);
    const auto fitted = [&](const at::Tensor& mel) {
      return mel.index_select(1, at::arange(wanted, at::kLong).clamp_max(frames - 1));
    };
    const at::Tensor mel = source->read(0, frames);
    if (frames != model_.mels) return fitted(mel);
    const at::Tensor own = reference_models::MelFeatures(model_)(audio).mel;
    const auto distance = [&](const at::Tensor& one) {
      return (fitted(one) - own).abs().sum().item<double>();
    };
    return fitted(distance(mel) <= distance(mel.t()) ? mel : mel.t());
  } catch (const UsageError& problem) {
    throw BadAudio(c10::str("its mel ", path.string(), " does not fit: ", problem.what(),
                            " (--pairs=false computes all mels instead)"));
  }
}

}  // namespace lockstep::vocoder
