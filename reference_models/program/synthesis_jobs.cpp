#include "synthesis_jobs.h"

#include <map>
#include <set>

#include "data/audio_file.h"
#include "data/clip_list.h"

namespace lockstep::vocoder {
namespace {

void synthesize_file(const SavedModel& saved, MelSource& mel, const SynthesisJob& job,
                     const SynthesisOptions& options, Console& console) {
  const auto& shape = saved.model->config();
  if (!mel.findings().warning.empty()) console.warn(mel.findings().warning);
  if (const auto& statistics = mel.findings().statistics) {
    if (const auto doubt = scale_doubt(*statistics, saved.statistics, shape.architecture)) {
      console.warn("warning: " + job.input.string() + ": " + *doubt);
    }
  }
  prepare_folder(fs::absolute(job.out).parent_path());
  const Stopwatch watch;
  const int64_t clipped = synthesize_wav(*saved.model, mel, job.out, options);
  const double taken = watch.seconds();
  const int64_t samples = mel.extent().samples;
  const double length = static_cast<double>(samples) / static_cast<double>(shape.audio.sample_rate);
  console.say(c10::str("wrote ", job.out.string(), ": ", fixed(length, 2), " s of audio in ",
                       fixed(taken, 2), " s, real-time factor ", significant(taken / length)));
  if (clipped > samples / 20) {
    console.warn(c10::str("warning: ", 100 * clipped / samples, "% of ", job.out.string(),
                          " is clipped. The model is barely trained, the temperature is too high, "
                          "or the input is not what the model was trained on"));
  }
  if (samples > shape.audio.fft_size / 2) {
    const double distance = mel_distance(*open_mel(job.input, shape), job.out, shape);
    console.say("mel distance " + fixed(distance, 2) + " dB");
  }
}

}  // namespace

std::vector<SynthesisJob> folder_jobs(const fs::path& input, const fs::path& out,
                                      Console& console) {
  if (std::error_code error; fs::equivalent(input, out, error)) {
    throw UsageError("--out is the folder of --input; give another, so that no input is replaced");
  }
  ClipList list = search_folder(
      input, [](std::string_view name) { return has_audio_extension(name) || is_npy(name); });
  check_clip_count(input, list.names.size());
  for (const std::string& note : list.notes) console.warn(note);
  // An earlier call's results are no input.
  if (is_within(out, input)) {
    std::erase_if(list.names,
                  [&](const std::string& name) { return is_within(input / name, out); });
  }
  if (list.names.empty()) {
    throw UsageError("there is no recording or .npy file in " + input.string() +
                     " outside --out; give a folder that has some");
  }

  const auto as_wav = [](const std::string& name) {
    return fs::path(name).replace_extension(".wav").string();
  };
  std::map<std::string, int> claims;
  std::set<fs::path> taken;
  for (const std::string& name : list.names) {
    ++claims[as_wav(name)];
    std::error_code error;
    taken.insert(fs::weakly_canonical(fs::absolute(input / name), error));
  }
  std::vector<SynthesisJob> jobs;
  for (const std::string& name : list.names) {
    // Beside a.wav, a.npy becomes a.npy.wav.
    const bool contested = claims[as_wav(name)] > 1 && name != as_wav(name);
    jobs.push_back({input / name, out / (contested ? name + ".wav" : as_wav(name))});
    std::error_code error;
    if (!taken.insert(fs::weakly_canonical(fs::absolute(jobs.back().out), error)).second) {
      throw UsageError(jobs.back().out.string() +
                       " would replace an input or another result; give another --out, or rename " +
                       jobs.back().input.string());
    }
  }
  prepare_folder(out);
  return jobs;
}

void run_jobs(const SavedModel& saved, const std::vector<SynthesisJob>& jobs,
              const SynthesisOptions& options, Console& console) {
  const auto& shape = saved.model->config();
  bool told_of_resampling = false;
  int64_t refused = 0;
  int64_t failed = 0;
  for (const SynthesisJob& job : jobs) {
    try {
      const auto mel = open_mel(job.input, shape);
      if (mel->findings().resampled && !std::exchange(told_of_resampling, true)) {
        console.warn(c10::str("resampling to the model's ", shape.audio.sample_rate, " Hz"));
      }
      synthesize_file(saved, *mel, job, options, console);
    } catch (const Error& error) {
      if (jobs.size() == 1) throw;
      const bool is_input = dynamic_cast<const UsageError*>(&error) != nullptr;
      console.warn(is_input ? error.what() : job.input.string() + ": " + error.what());
      ++(is_input ? refused : failed);
    }
  }
  if (refused + failed == 0) return;
  const std::string summary = c10::str(refused + failed, " of ", jobs.size(),
                                       " files gave no sound, for the reasons above");
  if (failed > 0) throw Error(summary);
  throw UsageError(summary);
}

}  // namespace lockstep::vocoder
