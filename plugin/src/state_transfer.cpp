#include "state_transfer.h"

#include <ATen/Context.h>

#include <ATen/ops/empty.h>
#include <lockstep/ddp/detail/exchange.h>

#include <iomanip>
#include <mutex>
#include <sstream>

namespace lockstep::detail {
namespace {

std::string list_contents(const StateDict& state) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out << state.values.size() << ' ' << state.tensors.size();
  for (const auto& [name, value] : state.values) {
    out << ' ' << std::quoted(name) << ' ' << std::quoted(value);
  }
  for (const auto& [name, tensor] : state.tensors) {
    out << ' ' << std::quoted(name) << ' ' << static_cast<int>(tensor.scalar_type()) << ' '
        << tensor.dim();
    for (const std::int64_t size : tensor.sizes()) out << ' ' << size;
  }
  return out.str();
}

StateDict allocate_contents(const std::string& list) {
  std::istringstream in(list);
  in.imbue(std::locale::classic());
  StateDict state;
  std::size_t values = 0;
  std::size_t tensors = 0;
  in >> values >> tensors;
  std::string name;
  while (values-- > 0 && in >> std::quoted(name)) in >> std::quoted(state.values[name]);
  while (tensors-- > 0) {
    int dtype = 0;
    std::size_t dimensions = 0;
    in >> std::quoted(name) >> dtype >> dimensions;
    std::vector<std::int64_t> shape(dimensions);
    for (std::int64_t& size : shape) in >> size;
    state.tensors[name] = at::empty(shape, static_cast<c10::ScalarType>(dtype));
  }
  return state;
}

std::vector<std::pair<std::string, at::Generator>> generators_of(const World& world) {
  std::vector<std::pair<std::string, at::Generator>> generators{
      {"/cpu", at::globalContext().defaultGenerator(c10::kCPU)}};
  if (world.device().is_cuda()) {
    generators.emplace_back("/cuda", at::globalContext().defaultGenerator(world.device()));
  }
  return generators;
}

}  // namespace

void broadcast_state(const World& world, StateDict& state, const CallSite& site) {
  if (world.size() == 1) return;
  const std::string list = world.broadcast(world.is_main() ? list_contents(state) : "", 0, site);
  if (!world.is_main()) state = allocate_contents(list);
  std::vector<at::Tensor> tensors;
  tensors.reserve(state.tensors.size());
  for (const auto& [name, tensor] : state.tensors) tensors.push_back(tensor);
  broadcast_tensors(world, tensors, 0);
}

StateDict own_random_state(const World& world) {
  StateDict state;
  for (auto& [kind, generator] : generators_of(world)) {
    const std::lock_guard lock(generator.mutex());
    state.tensors[std::to_string(world.rank()) + kind] = generator.get_state();
  }
  return state;
}

StateDict gather_random_state(const World& world, const CallSite& site) {
  StateDict state;
  for (const auto& [name, own] : own_random_state(world).tensors) {
    const std::string kind = name.substr(name.find('/'));
    const auto all = world.all_gather(own, site);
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
