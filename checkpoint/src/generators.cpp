#include "generators.h"

#include <ATen/Context.h>

#include <mutex>

namespace lockstep::detail {
namespace {

std::vector<std::pair<std::string, at::Generator>> generators_of(const World& world) {
  std::vector<std::pair<std::string, at::Generator>> generators{
      {"/cpu", at::globalContext().defaultGenerator(c10::kCPU)}};
  if (world.device().is_cuda()) {
    generators.emplace_back("/cuda", at::globalContext().defaultGenerator(world.device()));
  }
  return generators;
}

}  // namespace

StateDict own_random_state(const World& world) {
  StateDict state;
  for (auto& [kind, generator] : generators_of(world)) {
    const std::lock_guard lock(generator.mutex());
    state.tensors[std::to_string(world.rank()) + kind] = generator.get_state();
  }
  return state;
}

StateDict gather_random_state(const World& world) {
  StateDict state;
  for (const auto& [name, own] : own_random_state(world).tensors) {
    const std::string kind = name.substr(name.find('/'));
    const auto all = world.all_gather(own);
    for (std::size_t r = 0; r < all.size(); ++r) state.tensors[std::to_string(r) + kind] = all[r];
  }
  return state;
}

void load_random_state(const World& world, const StateDict& state, bool dry_run) {
  for (auto& [kind, generator] : generators_of(world)) {
    const auto found = state.tensors.find(std::to_string(world.rank()) + kind);
    if (found == state.tensors.end()) continue;
    const std::lock_guard lock(generator.mutex());
    try {
      (dry_run ? generator.clone() : generator).set_state(found->second);
    } catch (const c10::Error& error) {
      throw CheckpointError(std::string("its random state cannot be used: ") +
                            error.what_without_backtrace());
    }
  }
}

}  // namespace lockstep::detail
