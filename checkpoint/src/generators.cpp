#include "generators.h"

#include <ATen/Context.h>
#include <ATen/ops/tensor.h>
#include <lockstep/checkpoint/detail/roster.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/ddp/detail/random_streams.h>

#include <algorithm>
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

/// What the names of each saved rank start with.
std::vector<std::string> saved_ranks(const StateDict& state) {
  std::vector<std::string> ranks;
  for (const auto& [name, tensor] : state.tensors) {
    if (name.ends_with("/cpu")) ranks.push_back(name.substr(0, name.find('/')));
  }
  return ranks;
}

/// Sets the generators, or with `dry_run` copies of them. Returns the CPU's seed.
std::uint64_t take_state_of(const std::string& rank, const World& world, const StateDict& state,
                            bool dry_run) {
  std::optional<std::uint64_t> seed;
  for (auto& [kind, own] : generators_of(world)) {
    const auto found = state.tensors.find(rank + kind);
    if (found == state.tensors.end()) continue;
    const std::lock_guard lock(own.mutex());
    at::Generator generator = dry_run ? own.clone() : own;
    try {
      generator.set_state(found->second);
    } catch (const c10::Error& error) {
      throw CheckpointError(std::string("its random state cannot be used: ") +
                            error.what_without_backtrace());
    }
    if (!seed) seed = generator.current_seed();
  }
  return seed.value_or(0);
}

/// Some rank was not saved, as after a rescue. With one seed on all ranks, a saved rank's state
/// is its own too. See Note [Random streams].
void start_strangers(const World& world, const StateDict& state, std::int64_t steps) {
  const std::vector<std::string> saved = saved_ranks(state);
  const std::string own = std::to_string(world.rank());
  const bool is_stranger = std::ranges::count(saved, own) == 0;
  const std::uint64_t seed = take_state_of(saved[0], world, state, true);
  const bool one_seed =
      saved.size() > 1 ? seed == take_state_of(saved[1], world, state, true) : compare_seeds(world);
  take_state_of(is_stranger ? saved[0] : own, world, state, false);

  if (one_seed || !is_stranger) return;
  for (auto& [kind, generator] : generators_of(world)) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(Hash().add(seed).add(steps).add(own).value());
  }
}

}  // namespace

StateDict own_random_state(const World& world) {
  StateDict state;
  for (auto& [kind, generator] : generators_of(world)) {
    const std::lock_guard lock(generator.mutex());
    state.tensors[std::to_string(world.rank()) + kind] = generator.get_state();
  }
  if (world.size() == 1) return state;
  const auto seed = own_seed();
  state.tensors[c10::str(world.rank(), "/own_seed")] = at::tensor(
      std::vector<std::int64_t>{seed ? 1 : 0, static_cast<std::int64_t>(seed.value_or(0))},
      c10::kLong);
  return state;
}

StateDict gather_random_state(const World& world, bool once_if_equal) {
  StateDict state, first;
  for (const auto& [name, own] : own_random_state(world).tensors) {
    const std::string kind = name.substr(name.find('/'));
    const auto all = world.all_gather(own);
    for (std::size_t r = 0; r < all.size(); ++r) state.tensors[std::to_string(r) + kind] = all[r];
    if (kind == "/own_seed") continue;
    first.tensors["0" + kind] = all[0];
    once_if_equal = once_if_equal && std::ranges::all_of(all, [&](const at::Tensor& one) {
                      return one.equal(all[0]);
                    });
  }
  return once_if_equal ? first : state;
}

void check_random_state(const World& world, const StateDict& state) {
  const std::vector<std::string> saved = saved_ranks(state);
  for (std::size_t k = 0; k < saved.size(); ++k) {
    if (k < 2 || saved[k] == std::to_string(world.rank()))
      take_state_of(saved[k], world, state, true);
  }
  const std::string seed = c10::str(world.rank(), "/own_seed");
  if (state.tensors.contains(seed)) stored_vector(state, seed, c10::kLong, 2);
}

void load_random_state(const World& world, const StateDict& state, std::int64_t steps) {
  if (saved_ranks(state).empty()) return;
  const auto all_have = [&](const char* kind) {
    for (int r = 0; r < world.size(); ++r) {
      if (!state.tensors.contains(c10::str(r, kind))) return false;
    }
    return true;
  };
  all_have("/cpu") ? void(take_state_of(std::to_string(world.rank()), world, state, false))
                   : start_strangers(world, state, steps);
  if (world.size() == 1) return;
  if (!all_have("/own_seed")) return void(compare_seeds(world));
  const auto* seed =
      state.tensors.at(c10::str(world.rank(), "/own_seed")).const_data_ptr<std::int64_t>();
  set_own_seed(seed[0] != 0 ? std::optional<std::uint64_t>(seed[1]) : std::nullopt);
}

}  // namespace lockstep::detail
