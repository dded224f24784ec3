#include <lockstep/plugin/detail/checkpoint_files.h>
#include <lockstep/plugin/saved.h>

namespace lockstep {
namespace {

StateDict read_saved_under(const std::filesystem::path& checkpoint, const std::string& prefix) {
  const StateDict all = detail::read_checkpoint(checkpoint).state;
  StateDict part;
  const auto select = [&](const auto& from, auto& to) {
    for (const auto& [name, value] : from) {
      if (name.starts_with(prefix)) to[name.substr(prefix.size())] = value;
    }
  };
  select(all.tensors, part.tensors);
  select(all.values, part.values);
  return part;
}

}  // namespace

std::vector<std::filesystem::path> list_saved(const std::filesystem::path& path) {
  if (detail::is_checkpoint(path)) return {path};
  return detail::list_checkpoints(path);
}

std::optional<std::filesystem::path> best_saved(const std::filesystem::path& root) {
  return detail::best_checkpoint(root);
}

StateDict read_saved_weights(const std::filesystem::path& checkpoint) {
  return read_saved_under(checkpoint, "model/");
}

StateDict read_saved_state(const std::filesystem::path& checkpoint, const std::string& name) {
  return read_saved_under(checkpoint, "state/" + name + "/");
}

}  // namespace lockstep
