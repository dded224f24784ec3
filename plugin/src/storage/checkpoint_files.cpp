// Finding and reading checkpoints. Writing is in publication.cpp.
#include "folders.h"
#include "tensor_file.h"

namespace lockstep::detail {
namespace {

namespace fs = std::filesystem;
using namespace storage;  // NOLINT(google-build-using-namespace): this is its front

StateDict read_part(const fs::path& path, const Digest& expected) {
  return reading(path, [&] {
    File file(path, File::Mode::Read);
    if (file.size() != expected.bytes) {
      throw Fault(std::string(file.size() < expected.bytes ? "it is truncated" : "it was altered") +
                  ": it has " + std::to_string(file.size()) + " bytes, and was written with " +
                  std::to_string(expected.bytes));
    }
    StateDict part = read_tensors(file);
    if (file.digest().checksum != expected.checksum) {
      throw Fault("its checksum does not match: it was altered after it was written");
    }
    return part;
  });
}

}  // namespace

Checkpoint read_checkpoint(const fs::path& one) {
  Manifest manifest = read_manifest(one);
  StateDict state = read_part(one / kStateFile, manifest.state);
  for (auto& [name, tensor] : read_part(one / kModelFile, manifest.model).tensors) {
    state.tensors[std::string(kModelTensorPrefix) + name] = std::move(tensor);
  }
  state.values = std::move(manifest.values);
  return {one, manifest.step, manifest.metric, std::move(state)};
}

std::vector<fs::path> list_checkpoints(const fs::path& root) {
  return naming_file("list", root, [&] {
    std::vector<fs::path> paths;
    for (const StepFolder& folder : step_folders(root)) paths.push_back(folder.path);
    return paths;
  });
}

std::optional<fs::path> best_checkpoint(const fs::path& root) {
  return naming_file("list", root, [&] { return lowest_metric_among(step_folders(root)); });
}

bool is_abandoned(const fs::path& one) {
  std::error_code unreadable;
  return fs::exists(one / kAbandonedFile, unreadable);
}

bool is_checkpoint(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return false;
  // A root may hold exported weights, or another program's manifest, so neither decides alone.
  return step_in_name(fs::canonical(path, error).filename().string()) ||
         fs::exists(path / kStateFile, error) || intact_manifest(path);
}

}  // namespace lockstep::detail
