#include "saving/collect.h"

#include <lockstep/checkpoint/detail/saved_files.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/message.h>
#include <lockstep/kernels/detail/cpu_reads.h>

namespace lockstep::detail {
namespace {

constexpr const char* kCollecting = "collecting a checkpoint";

/// Of each tensor and value, by name.
using Prints = std::map<std::string, std::uint64_t>;

/// For a snapshot whose items each have a tensor of their own.
Prints prints_of(const Snapshot& added) {
  std::unordered_map<c10::Device, std::vector<const Snapshot::Item*>> on_device;
  for (const Snapshot::Item& item : added.items)
    on_device[added.memory[item.memory].device()].push_back(&item);
  Prints prints;
  for (const auto& [device, items] : on_device) {
    std::vector<at::Tensor> tensors;
    for (const Snapshot::Item* item : items) tensors.push_back(added.memory[item->memory]);
    for (std::size_t k = 0; const std::int64_t sum : kernels::read_checksums(tensors, device)) {
      const Snapshot::Item& item = *items[k++];
      prints[item.name] = Hash()
                              .add(sum)
                              .add(hash_all(item.sizes))
                              .add(hash_all(item.strides))
                              .add(static_cast<std::uint64_t>(item.dtype))
                              .value();
    }
  }
  for (const auto& [name, value] : added.values)
    prints[name] = Hash().add(prints[name]).add(value).value();
  return prints;
}

/// 0 if there is none.
std::uint64_t print_under(const Prints& prints, const std::string& prefix) {
  Hash hash;
  for (auto one = prints.lower_bound(prefix); one != prints.end() && one->first.starts_with(prefix);
       ++one)
    hash.add(one->first).add(one->second);
  return hash.value();
}

/// Collective. Leaves another rank than 0 with what is its own, and marks the states that differ.
void keep_differences(const World& world, const std::vector<Run::Entry>& entries,
                      const Prints& prints, Snapshot& added, const CallSite& site) {
  std::map<std::string, std::uint64_t> own;
  for (const Run::Entry& entry : entries)
    own[entry.prefix] = entry.is_member ? 0 : print_under(prints, entry.prefix);
  std::set<std::string> differing, given;
  const auto messages = world.all_gather(to_message(own), site);
  const auto mains = from_message<Prints>(messages[0]);
  for (const std::string& message : std::span(messages).subspan(1)) {
    for (const auto& [prefix, print] : from_message<Prints>(message)) {
      if (mains.contains(prefix) && mains.at(prefix) != print) differing.insert(prefix);
      if (print != 0) given.insert(prefix);
    }
  }
  std::erase_if(differing, [&](const std::string& prefix) { return !given.contains(prefix); });
  const auto differs = [&](const std::string& name) {
    return std::ranges::any_of(differing,
                               [&](const std::string& prefix) { return name.starts_with(prefix); });
  };
  Prints main_prints;
  if (!differing.empty())
    main_prints = from_message<Prints>(world.broadcast(to_message(prints), 0, site));
  if (world.is_main()) {
    for (const Run::Entry& entry : entries)
      added.values[entry.marker] = differing.contains(entry.prefix) ? Run::kByRank : "";
    return;
  }
  const auto is_mains = [&](const std::string& name) {
    return !differs(name) ||
           (main_prints.contains(name) && main_prints.at(name) == prints.at(name));
  };
  std::erase_if(added.values, [&](const auto& value) { return is_mains(value.first); });
  std::erase_if(added.items, [&](const Snapshot::Item& item) {
    if (is_mains(item.name)) added.memory[item.memory].reset();
    return is_mains(item.name);
  });
  std::vector<std::string> absent;
  for (const auto& [name, print] : main_prints) {
    // A tensor and a text may share a name, and this rank may have only one of the two.
    if (differs(name) && !(prints.contains(name) && is_mains(name))) absent.push_back(name);
  }
  if (!absent.empty() || !added.items.empty() || !added.values.empty())
    added.values[kAbsent] =
        nlohmann::json(absent).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

Snapshot collect(Run& run, const CallSite& site) {
  const World& world = run.world;
  HostCode& host = run.step.host_code();
  std::vector<Run::Entry> entries = run.entries();
  Snapshot snapshot;
  snapshot.metadata = run.metadata;
  std::map<std::string, StateDict> built_in;
  Prints prints;
  const auto save_entries = [&] {
    for (const Run::Entry& entry : entries) {
      host.run([&] {
        StateDict state = entry.hooks.save();
        if (!world.is_main())
          std::erase_if(state.tensors, [](const auto& one) { return !one.second.defined(); });
        entry.marker.empty() ? void(built_in[entry.prefix] = state)
                             : snapshot.add(entry.prefix, state);
      });
    }
    if (world.size() > 1) prints = prints_of(snapshot);
  };
  throw_if(run.attempt(kCollecting, true, save_entries, site));
  std::erase_if(entries, [](const Run::Entry& entry) { return entry.marker.empty(); });
  keep_differences(world, entries, prints, snapshot, site);

  const auto save_training = [&] {
    for (const auto& [prefix, state] : built_in) {
      if (world.is_main()) snapshot.add(prefix, state);
    }
    for (const auto& [member, prefix] : run.family())
      member->training.save(snapshot, prefix, member->step.progress());
  };
  throw_if(run.attempt(kCollecting, true, save_training, site));
  return snapshot;
}

}  // namespace lockstep::detail
