// The engine's part of a checkpoint. docs/checkpoint-format.md lists the names.

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <lockstep/kernels/detail/optimizer_options.h>
#include <lockstep/kernels/detail/prefixes.h>
#include <lockstep/kernels/detail/text.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "engine_impl.h"

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::fused_rule;
using lockstep::detail::insert_under;
using lockstep::detail::with_prefix;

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

/// The optimizers' kinds, without namespaces, and their groups.
std::string describe_groups(const Optimizers& optimizers) {
  std::vector<std::string> parts;
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    const std::string type = lockstep::detail::type_name(optimizer);
    std::vector<std::size_t> sizes;
    for (const auto& group : optimizer.param_groups()) sizes.push_back(group.params().size());
    parts.push_back(c10::str(type.substr(type.find_last_of(':') + 1), " with groups of [",
                             c10::Join(", ", sizes), "] parameters"));
  }
  return c10::Join(" and ", parts);
}

at::Tensor save_archive(const torch::optim::Optimizer& optimizer) {
  torch::serialize::OutputArchive archive;
  optimizer.save(archive);
  std::ostringstream stream;
  archive.save_to(stream);
  const std::string text = stream.str();
  at::Tensor bytes = at::empty({std::ssize(text)}, c10::kByte);
  std::copy(text.begin(), text.end(), static_cast<char*>(bytes.data_ptr()));
  return bytes;
}

torch::serialize::InputArchive open_archive(const at::Tensor& bytes, c10::Device device) {
  torch::serialize::InputArchive archive;
  archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(), device);
  return archive;
}

std::string archive_name(std::size_t optimizer) {
  return c10::str("optimizers/archive", optimizer);
}

}  // namespace

std::int64_t stored_steps(const StateDict& state) {
  const auto steps = stored_vector(state, "steps", c10::kLong, 1).item<std::int64_t>();
  if (steps < 0) throw CheckpointError("its step count is negative");
  return steps;
}

StateDict Engine::weights(bool keep) {
  impl_->refresh();
  return impl_->weights.read(keep);
}

void Engine::check_weights(const StateDict& weights) const {
  impl_->refresh();
  impl_->weights.check(weights);
}

void Engine::load_weights(const StateDict& weights) {
  impl_->store.clear();
  impl_->weights.load(weights);
}

StateDict Engine::state(bool keep) {
  Impl& self = *impl_;
  StateDict state;
  insert_under(state, "model/", weights(keep));
  insert_under(state, "moments/", self.fused.read(keep));
  if (!keep) return state;

  const Optimizers& optimizers = self.parameters.optimizers();
  state.values["optimizers/groups"] = describe_groups(optimizers);
  state.tensors["optimizers/options"] =
      at::tensor(lockstep::detail::read_options(optimizers), c10::kDouble);
  for (std::size_t o = 0; o < optimizers.size(); ++o) {
    if (fused_rule(optimizers[o])) continue;
    const at::Tensor bytes = save_archive(optimizers[o]);
    if (!optimizers[o].get().state().empty() && open_archive(bytes, c10::kCPU).keys().empty()) {
      throw CheckpointError(lockstep::detail::type_name(optimizers[o]) +
                            " has state but saves none; override its save() and load()");
    }
    state.tensors[archive_name(o)] = bytes;
  }

  if (self.config.scale.dynamic) state.tensors["amp/scaler"] = self.scaler().cpu().clone();
  state.tensors["amp/counts"] = at::tensor(std::vector{self.updates, self.skips}, c10::kLong);
  state.tensors["amp/sample_reference"] = at::tensor(self.store.reference(), c10::kDouble);
  // The layout decides how sums over ranks round.
  std::vector<std::int64_t> managed(self.store.managed().begin(), self.store.managed().end());
  state.tensors["amp/managed"] = at::tensor(managed, c10::kLong);
  return state;
}

void Engine::check_state(const StateDict& state) {
  Impl& self = *impl_;
  check_weights(with_prefix(state, "model/"));

  const Optimizers& optimizers = self.parameters.optimizers();
  const auto groups = state.values.find("optimizers/groups");
  if (groups == state.values.end() || groups->second != describe_groups(optimizers)) {
    throw CheckpointError(c10::str("it was saved with ",
                                   groups == state.values.end() ? "no optimizer" : groups->second,
                                   ", and this run has ", describe_groups(optimizers),
                                   "; build the same optimizers, or load only the weights"));
  }
  const auto options = lockstep::detail::read_options(optimizers);
  stored_vector(state, "optimizers/options", c10::kDouble, std::ssize(options));
  self.fused.check(with_prefix(state, "moments/"));

  const auto positive = [](const at::Tensor& value) {
    return std::isfinite(value.item<double>()) && value.item<double>() > 0;
  };
  const at::Tensor& managed = stored_vector(state, "amp/managed", c10::kLong, std::nullopt);
  bool sound = positive(stored_vector(state, "amp/sample_reference", c10::kDouble, 1)) &&
               stored_vector(state, "amp/counts", c10::kLong, 2).min().item<std::int64_t>() >= 0 &&
               (managed >= 0).logical_and(managed < std::ssize(self.parameters)).all().item<bool>();
  if (state.tensors.contains("amp/scaler")) {
    sound = sound && positive(stored_vector(state, "amp/scaler", c10::kDouble, 2)[0]);
  }
  if (!sound) throw CheckpointError("its loss scale or its counts are out of range");

  // Only the optimizer itself can read its archive, so it tries, and is then put back.
  for (std::size_t o = 0; o < optimizers.size(); ++o) {
    if (fused_rule(optimizers[o])) continue;
    torch::optim::Optimizer& optimizer = optimizers[o];
    const at::Tensor& bytes = stored_vector(state, archive_name(o), c10::kByte, std::nullopt);
    const at::Tensor before = save_archive(optimizer);
    const auto load = [&](const at::Tensor& from) {
      auto archive = open_archive(from, self.parameters.device());
      optimizer.state().clear();
      optimizer.load(archive);
    };
    try {
      load(bytes);
    } catch (const std::exception& error) {
      load(before);
      throw CheckpointError(c10::str("optimizer ", o, " cannot read its state: ", error.what()));
    }
    load(before);
  }
}

void Engine::load_state(const StateDict& state) {
  Impl& self = *impl_;
  load_weights(with_prefix(state, "model/"));
  const at::Tensor& managed = state.tensors.at("amp/managed");
  self.store.manage({managed.const_data_ptr<std::int64_t>(),
                     managed.const_data_ptr<std::int64_t>() + managed.numel()});

  const Optimizers& optimizers = self.parameters.optimizers();
  for (std::size_t o = 0; o < optimizers.size(); ++o) {
    if (fused_rule(optimizers[o])) continue;
    auto archive = open_archive(state.tensors.at(archive_name(o)), self.parameters.device());
    optimizers[o].get().state().clear();
    optimizers[o].get().load(archive);
  }
  const at::Tensor& options = state.tensors.at("optimizers/options");
  lockstep::detail::write_options(
      optimizers, {options.const_data_ptr<double>(), static_cast<std::size_t>(options.numel())});
  self.fused.load(with_prefix(state, "moments/"));

  // A fixed scale is this run's own choice, and a run without a dynamic one has none to pass on.
  const LossScale& scale = self.config.scale;
  const auto scaler = state.tensors.find("amp/scaler");
  if (scale.dynamic) {
    self.scaler().copy_(scaler != state.tensors.end()
                            ? scaler->second
                            : at::tensor({scale.initial, 0.0}, c10::kDouble));
    self.scaler()[0].clamp_(scale.min, scale.max);
  }
  const at::Tensor& counts = state.tensors.at("amp/counts");
  self.updates = counts[0].item<std::int64_t>();
  self.set_skips(counts[1].item<std::int64_t>());
  self.store.set_reference(state.tensors.at("amp/sample_reference").item<double>());
}

void Engine::detach() {
  impl_->refresh();
  impl_->store.clear();
  impl_->fused.restore();
  impl_->weights.restore();
}

}  // namespace lockstep::amp::detail
