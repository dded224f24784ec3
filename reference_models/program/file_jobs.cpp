#include "file_jobs.h"

#include <lockstep/core/error.h>

#include <algorithm>
#include <set>

#include "data/clip_list.h"

namespace lockstep::vocoder {
namespace {

std::vector<std::string> inputs_in(const fs::path& input, const fs::path& out, const JobKind& kind,
                                   Console& console) {
  const bool results_are_input = kind.wanted(kind.extension);
  if (std::error_code error; results_are_input && fs::equivalent(input, out, error))
    throw UsageError("--out is the folder of --input; give another, so that no input is replaced");
  ClipList list = search_folder(input, kind.wanted);
  check_clip_count(input, list.names.size());
  for (const std::string& note : list.notes) console.warn(note);
  // An earlier call's results are no input.
  if (results_are_input && is_within(out, input)) {
    int64_t others = 0;
    std::erase_if(list.names, [&](const std::string& name) {
      if (!is_within(input / name, out)) return false;
      if (!kind.is_ours(input / name) && others++ == 0)
        console.warn("passing over " + (input / name).string() + " and all else in --out");
      return true;
    });
  }
  if (list.names.empty()) {
    throw UsageError("there is no recording" +
                     std::string(results_are_input ? " or .npy file" : "") + " to read in " +
                     input.string() + "; give a folder that has some");
  }
  return list.names;
}

std::vector<FileJob> folder_jobs(const fs::path& input, const fs::path& out, const JobKind& kind,
                                 Console& console) {
  const std::vector<std::string> names = inputs_in(input, out, kind, console);
  const auto as_result = [&](const std::string& name) {
    return fs::path(name).replace_extension(kind.extension).string();
  };
  std::map<std::string, int> claims;
  std::set<fs::path> taken;
  std::error_code error;
  for (const std::string& name : names) {
    ++claims[as_result(name)];
    taken.insert(fs::weakly_canonical(fs::absolute(input / name), error));
  }
  std::vector<FileJob> jobs;
  for (const std::string& name : names) {
    // Beside a.wav, a.npy becomes a.npy.wav.
    const bool contested = claims[as_result(name)] > 1 && name != as_result(name);
    jobs.push_back({input / name, out / (contested ? name + kind.extension : as_result(name))});
    if (!taken.insert(fs::weakly_canonical(fs::absolute(jobs.back().out), error)).second) {
      throw UsageError(jobs.back().out.string() +
                       " would replace an input or another result; give another --out, or rename " +
                       jobs.back().input.string());
    }
  }
  prepare_folder(out);
  return jobs;
}

}  // namespace

std::vector<FileJob> plan_jobs(const fs::path& input, const fs::path& out, const JobKind& kind,
                               bool overwrite, Console& console) {
  std::vector<FileJob> jobs{{input, out}};
  if (std::error_code error; fs::is_directory(input, error)) {
    jobs = folder_jobs(input, out, kind, console);
  } else {
    require_other_file(out, {input});
  }
  require_replaceable(jobs, kind.is_ours, overwrite);
  return jobs;
}

void require_other_file(const fs::path& out, const std::vector<fs::path>& inputs) {
  for (const fs::path& input : inputs) {
    if (std::error_code error; fs::equivalent(out, input, error))
      throw UsageError("--out would replace the input " + input.string() + "; give another name");
  }
}

void require_replaceable(const std::vector<FileJob>& jobs, IsOurs is_ours, bool overwrite) {
  for (const FileJob& job : jobs) {
    std::error_code error;
    if (!fs::exists(job.out, error)) continue;
    if (!fs::is_regular_file(job.out, error))
      throw UsageError(job.out.string() + " is not a regular file; give another --out");
    if (overwrite || fs::is_empty(job.out, error) || (is_ours != nullptr && is_ours(job.out)))
      continue;
    throw UsageError(job.out.string() +
                     " exists, and is not known to be this command's own result; give another "
                     "--out, or --overwrite to replace it");
  }
}

void run_jobs(const std::vector<FileJob>& jobs, Console& console,
              const std::function<void(const FileJob&)>& run) {
  int64_t refused = 0;
  int64_t failed = 0;
  for (const FileJob& job : jobs) {
    try {
      run(job);
    } catch (const Error& error) {
      if (jobs.size() == 1) throw;
      const bool is_input = dynamic_cast<const UsageError*>(&error) != nullptr;
      console.warn(is_input ? error.what() : job.input.string() + ": " + error.what());
      ++(is_input ? refused : failed);
    }
  }
  if (refused + failed == 0) return;
  const std::string summary = c10::str(refused + failed, " of ", jobs.size(),
                                       " files gave no result, for the reasons above");
  if (failed > 0) throw Error(summary);
  throw UsageError(summary);
}

}  // namespace lockstep::vocoder
