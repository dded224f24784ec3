#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <lockstep/checkpoint/detail/roster.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/training/detail/model/optimizers.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace lockstep::detail {
namespace {

using Json = nlohmann::json;

constexpr const char* kNames = "optimizers/names";
constexpr const char* kOptions = "optimizers/options";
constexpr const char* kFirstOptions = "optimizers/first_options";

/// Nothing, unless each of `own` has its like among `saved`.
std::optional<Roster::Optimizer> in_order_of(const Roster::Optimizer& own,
                                             Roster::Optimizer saved) {
  if (own.kind != saved.kind) return std::nullopt;
  auto next = saved.groups.begin();
  for (const Roster::Group& group : own.groups) {
    const auto found = std::find_if(next, saved.groups.end(), [&](const Roster::Group& other) {
      return other.has_members_of(group) && other.options.size() == group.options.size();
    });
    if (found == saved.groups.end()) return std::nullopt;
    std::rotate(next++, found, found + 1);
  }
  return saved;
}

[[noreturn]] void refuse(const Roster& saved, const Roster& own, const Roster::Optimizer& misfit) {
  std::string which;
  if (saved.describe() == own.describe()) {
    for (const Roster::Group& group : misfit.groups)
      which += " [" + list_names(group.members, 4) + "]";
    which = ", but none of its optimizers has the groups" + which;
  }
  throw CheckpointError(c10::str("it was saved with ", saved.describe(), ", and this run has ",
                                 own.describe(), which,
                                 "; build the same optimizers, or load only the weights"));
}

}  // namespace

const at::Tensor& stored_vector(const StateDict& state, const std::string& name,
                                c10::ScalarType dtype, std::optional<std::int64_t> size) {
  const auto found = state.tensors.find(name);
  if (found == state.tensors.end() || found->second.scalar_type() != dtype ||
      found->second.dim() != 1 || !found->second.is_cpu() || !found->second.is_contiguous() ||
      found->second.numel() != size.value_or(found->second.numel())) {
    throw CheckpointError("its '" + name + "' is missing or does not fit this model and optimizer");
  }
  return found->second;
}

bool Roster::Group::has_members_of(const Group& other) const {
  return members == other.members || std::multiset(members.begin(), members.end()) ==
                                         std::multiset(other.members.begin(), other.members.end());
}

Roster Roster::of(const Parameters& parameters) {
  Roster roster;
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    const std::string type = type_name(optimizer);
    auto& groups =
        roster.optimizers.emplace_back(Optimizer{type.substr(type.find_last_of(':') + 1)}).groups;
    for (const auto& real : optimizer.param_groups()) {
      Group& group = groups.emplace_back();
      for (const at::Tensor& tensor : real.params()) {
        const auto index = parameters.index_of(tensor);
        group.members.push_back(index ? parameters[*index].name : "");
      }
      for (const OptionValue& option : read_options(real.options()))
        group.options.push_back(option.value);
      group.first_options = group.options;
    }
  }
  return roster;
}

bool Roster::is_in(const StateDict& state) {
  return state.tensors.contains(kNames);
}

void Roster::write(StateDict& state) const {
  Json root{{"managed", managed}};
  std::vector<double> options, first_options;
  for (const Optimizer& optimizer : optimizers) {
    Json groups = Json::array();
    for (const Group& group : optimizer.groups) {
      groups.push_back({{"members", group.members}, {"options", group.options.size()}});
      options.insert(options.end(), group.options.begin(), group.options.end());
      first_options.insert(first_options.end(), group.first_options.begin(),
                           group.first_options.end());
      first_options.resize(options.size());
    }
    root["optimizers"].push_back({{"kind", optimizer.kind}, {"groups", std::move(groups)}});
  }
  const std::string text = root.dump(-1, ' ', false, Json::error_handler_t::replace);
  const at::Tensor bytes = state.tensors[kNames] = at::empty({std::ssize(text)}, c10::kByte);
  std::ranges::copy(text, static_cast<char*>(bytes.data_ptr()));
  state.tensors[kOptions] = at::tensor(options, c10::kDouble);
  state.tensors[kFirstOptions] = at::tensor(first_options, c10::kDouble);
}

Roster Roster::read(const StateDict& state) try {
  const at::Tensor& bytes = stored_vector(state, kNames, c10::kByte);
  const at::Tensor& options = stored_vector(state, kOptions, c10::kDouble);
  const at::Tensor& first_options =
      stored_vector(state, kFirstOptions, c10::kDouble, options.numel());
  const Json root = Json::parse(
      std::string_view(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()));
  Roster roster;
  root.at("managed").get_to(roster.managed);
  std::int64_t used = 0;
  for (const Json& optimizer : root.at("optimizers")) {
    auto& groups =
        roster.optimizers.emplace_back(Optimizer{optimizer.at("kind").get<std::string>()}).groups;
    for (const Json& group : optimizer.at("groups")) {
      const auto count = std::clamp<std::int64_t>(group.at("options").get<std::int64_t>(), 0,
                                                  options.numel() - used);
      const auto take = [&](const at::Tensor& all) {
        return std::vector(all.const_data_ptr<double>() + used,
                           all.const_data_ptr<double>() + used + count);
      };
      groups.push_back({group.at("members").get<std::vector<std::string>>(), take(options),
                        take(first_options)});
      used += count;
    }
  }
  return roster;
} catch (const Json::exception&) {
  throw CheckpointError(c10::str("its '", kNames, "' is malformed"));
}

std::string Roster::describe() const {
  std::vector<std::string> parts;
  for (const Optimizer& optimizer : optimizers) {
    std::vector<std::size_t> sizes;
    for (const Group& group : optimizer.groups) sizes.push_back(group.members.size());
    parts.push_back(
        c10::str(optimizer.kind, " with groups of [", c10::Join(", ", sizes), "] parameters"));
  }
  return c10::Join(" and ", parts);
}

Roster put_in_order(StateDict& state, const Roster& own, bool may_wait) {
  const Roster saved = Roster::read(state);
  Roster ordered{.managed = saved.managed};
  std::set<std::size_t> used;
  StateDict archives;
  for (const Roster::Optimizer& optimizer : own.optimizers) {
    std::optional<Roster::Optimizer> found;
    std::size_t o = 0;
    for (; o < saved.optimizers.size(); ++o) {
      if (!used.contains(o)) found = in_order_of(optimizer, saved.optimizers[o]);
      if (found) break;
    }
    if (!found || saved.optimizers.size() != own.optimizers.size() ||
        (!may_wait && found->groups.size() != optimizer.groups.size())) {
      refuse(saved, own, optimizer);
    }
    used.insert(o);
    if (const auto archive = state.tensors.extract(archive_name(o))) {
      for (std::size_t g = 0; g < optimizer.groups.size(); ++g)
        require_saved_order(optimizer.kind, optimizer.groups[g], saved.optimizers[o].groups[g]);
      archives.tensors[archive_name(ordered.optimizers.size())] = archive.mapped();
    }
    ordered.optimizers.push_back(std::move(*found));
  }
  state.tensors.merge(archives.tensors);
  ordered.write(state);
  return ordered;
}

void require_saved_order(const std::string& kind, const Roster::Group& own,
                         const Roster::Group& saved) {
  const auto [here, there] = std::ranges::mismatch(own.members, saved.members);
  if (here == own.members.end() || there == saved.members.end()) return;
  throw CheckpointError(c10::str(kind, " keeps its state by position, and has '", *here,
                                 "' where it was saved with '", *there,
                                 "'; list its parameters in the order that they had"));
}

}  // namespace lockstep::detail
