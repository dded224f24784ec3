#include <lockstep/core/detail/prefixes.h>
#include <lockstep/plugin/detail/checkpoint_files.h>
#include <lockstep/plugin/saved.h>

namespace lockstep {
std::vector<std::filesystem::path> list_saved(const std::filesystem::path& path) {
  if (detail::is_checkpoint(path)) return {path};
  return detail::list_checkpoints(path);
}

std::optional<std::filesystem::path> best_saved(const std::filesystem::path& root) {
  return detail::best_checkpoint(root);
}

StateDict read_saved_weights(const std::filesystem::path& checkpoint) {
  return detail::with_prefix(detail::read_checkpoint(checkpoint).state, "model/");
}

StateDict read_saved_state(const std::filesystem::path& checkpoint, const std::string& name) {
  return detail::with_prefix(detail::read_checkpoint(checkpoint).state, "state/" + name + "/");
}

}  // namespace lockstep
