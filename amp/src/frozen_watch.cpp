#include <lockstep/amp/detail/frozen_watch.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/passes.h>

namespace lockstep::amp::detail {
namespace {

using lockstep::detail::stamp_of;

/// A probe reads all frozen weights, so after the first updates it is rare.
constexpr std::int64_t kCloseUpdates = 32;
constexpr std::int64_t kProbeEvery = 16;

std::string_view top_module(std::string_view name) {
  return name.substr(0, name.find('.'));
}

}  // namespace

void FrozenWatch::look() {
  if (!config_.is_o2() || !config_.masters) return;
  had_gradient_.resize(parameters_.size());
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    if ((had_gradient_[i] && parameters_[i].is_trained()) || !weights_.was_cast(i)) {
      if (!entries_.empty()) entries_.erase(i);
      continue;
    }
    const std::uint64_t stamp = stamp_of(parameters_[i].tensor);
    Entry& entry = entries_.try_emplace(i, Entry{stamp}).first->second;
    if (std::exchange(entry.stamp, stamp) != stamp && started_) written_.insert(i);
  }
  read_probe();
}

void FrozenWatch::read_probe() {
  if (!probe_) return;
  const at::Tensor sums = probe_->get();
  probe_.reset();
  std::set<std::string_view> modules;
  for (std::size_t k = 0; k < probed_.size(); ++k) {
    const auto entry = entries_.find(probed_[k]);
    if (entry == entries_.end() || written_.contains(probed_[k])) continue;
    const std::int64_t sum = sums.const_data_ptr<std::int64_t>()[k];
    if (std::exchange(entry->second.checksum, sum).value_or(sum) != sum) {
      modules.insert(top_module(parameters_[probed_[k]].name));
    }
  }
  // Its neighbours may have had writes too, which changed no bit.
  for (const auto& [i, entry] : entries_) {
    if (modules.contains(top_module(parameters_[i].name))) written_.insert(i);
  }
}

void FrozenWatch::probe() {
  started_ = true;
  // Also one that was frozen after its backward is about to be updated.
  std::erase_if(entries_, [&](const auto& entry) {
    const bool updated =
        gradients_.slot(entry.first).present() && parameters_[entry.first].optimizer >= 0;
    if (updated) had_gradient_[entry.first] = true;
    return updated;
  });
  if ((++updates_ > kCloseUpdates && updates_ % kProbeEvery != 0) || probe_) return;
  probed_.clear();
  std::vector<at::Tensor> tensors;
  for (const auto& [i, entry] : entries_) {
    const at::Tensor& tensor = parameters_[i].tensor;
    if (!tensor.is_non_overlapping_and_dense() || tensor.device() != parameters_.device()) continue;
    probed_.push_back(i);
    tensors.push_back(tensor);
  }
  if (!tensors.empty()) probe_.emplace(kernels::checksums(tensors, parameters_.device()));
}

void FrozenWatch::restart() {
  probe_.reset();
  for (auto& [i, entry] : entries_) entry = {stamp_of(parameters_[i].tensor)};
}

void FrozenWatch::resume(std::int64_t steps, const Indices& written) {
  look();
  restart();
  written_ = {written.begin(), written.end()};
  started_ = steps > 0;
}

}  // namespace lockstep::amp::detail
