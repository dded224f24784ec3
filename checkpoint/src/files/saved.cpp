#include <lockstep/checkpoint/detail/saved_files.h>
#include <lockstep/core/detail/prefixes.h>
#include <lockstep/plugin/saved.h>

#include "folders.h"

namespace lockstep {

namespace fs = std::filesystem;

std::vector<fs::path> list_saved(const fs::path& path) {
  if (detail::is_checkpoint(path)) return {path};
  return storage::naming_file("list", path, [&] {
    std::vector<fs::path> paths;
    for (const storage::StepFolder& folder : storage::step_folders(path))
      paths.push_back(folder.path);
    return paths;
  });
}

std::optional<fs::path> best_saved(const fs::path& root) {
  return storage::naming_file("list", root,
                              [&] { return lowest_metric_among(storage::step_folders(root)); });
}

StateDict read_saved_weights(const fs::path& checkpoint) {
  return detail::with_prefix(detail::read_checkpoint(checkpoint, {"model/"}), "model/");
}

StateDict read_saved_state(const fs::path& checkpoint, const std::string& name, int rank) {
  const std::string prefix = "state/" + name + "/";
  const StateDict state = detail::read_checkpoint(checkpoint, {prefix, detail::own_prefix(rank)});
  return detail::with_prefix(detail::as_saved_by(state, rank), prefix);
}

}  // namespace lockstep
