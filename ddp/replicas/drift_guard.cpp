#include "drift_guard.h"

#include <lockstep/core/detail/hash.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/kernels/detail/cpu_reads.h>
#include <lockstep/training/detail/model/master.h>

#include "guards.h"

namespace lockstep::detail {
namespace {

DivergenceError drifted(const DivergenceError& difference, std::int64_t steps) {
  return {c10::str(difference.what(), " after step ", steps,
                   "; something wrote to it, or to its final gradient, on some ranks only. Make "
                   "such changes on all ranks alike, or inside initialize()"),
          difference.ranks()};
}

DivergenceError written_in_forward(const DivergenceError& difference, std::int64_t steps) {
  return {c10::str(difference.what(), " after step ", steps,
                   "; something wrote to it before this step's update, which was not applied. A "
                   "forward may do so from each rank's own batch, as an Embedding with max_norm "
                   "does. Make such a write on all ranks alike, as by limiting every row after "
                   "step(), or once inside initialize()"),
          difference.ranks()};
}

Vote vote_on_memory(const Parameters& parameters) {
  std::vector<at::Tensor> memory = tensors_of(parameters.parameters());
  for (const NamedTensor& parameter : parameters.parameters()) {
    const Master* master = Master::of(parameter.tensor);
    if (master != nullptr && !master->sharded && master->rest.defined())
      memory.push_back(master->rest);
  }
  return Vote::of(hash_all(kernels::read_checksums(memory, parameters.device())));
}

/// One of so many parts of a dense tensor's bytes, or all of a small one's.
std::span<std::byte> window_of(const at::Tensor& tensor, std::int64_t turn, std::size_t parts) {
  constexpr std::size_t kGrain = std::size_t{16} << 10U;
  const std::size_t bytes = tensor.nbytes();
  const std::size_t width = (bytes / parts / kGrain + 1) * kGrain;
  const std::size_t first = bytes <= width ? 0 : turn % ((bytes + width - 1) / width) * width;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): data_ptr() would cost a call for each tensor
  return {reinterpret_cast<std::byte*>(address_of(tensor)) + first, std::min(width, bytes - first)};
}

Vote vote_on(const at::Tensor& sums) {
  return Vote::of(
      Hash()
          .add(std::string_view(static_cast<const char*>(sums.const_data_ptr()), sums.nbytes()))
          .value());
}

}  // namespace

Vote DriftGuard::sample(std::int64_t steps, bool lags, bool with_masters) {
  constexpr std::size_t kParts = 16;
  if (lags && std::exchange(queued_at_, steps) == steps) return earlier_;
  const std::size_t parts = std::exchange(is_wide_, false) ? 1 : kParts;
  std::vector<std::span<std::byte>> windows;
  windows.reserve(parameters_.size());
  for (const NamedTensor& parameter : parameters_.parameters()) {
    const at::Tensor& tensor = parameter.tensor;
    if (tensor.layout() != c10::kStrided || tensor.device() != parameters_.device() ||
        !tensor.is_non_overlapping_and_dense())
      continue;
    const Master* master = with_masters && parameter.is_trained() ? Master::of(tensor) : nullptr;
    const bool is_whole = master != nullptr && !master->sharded && master->has_fp32_rest();
    windows.push_back(window_of(is_whole ? master->rest : tensor, steps, parts));
  }
  const at::Tensor sums = kernels::checksums_of(windows, parameters_.device());
  if (!lags) return vote_on(sums);
  earlier_ = queued_ ? vote_on(queued_->get()) : Vote();
  queued_.emplace(sums);
  return earlier_;
}

void DriftGuard::copy_from_main() {
  aligned_ = parameters_.size();
  broadcast_weights(world_, parameters_, parameters_.all(), 0, tensors_of(parameters_.buffers()));
}

void DriftGuard::start() {
  copy_from_main();
  first_step_ = true;
}

Vote DriftGuard::vote(bool due) {
  checksums_.clear();
  if (channel_.size() == 1 || !(due || first_step_ || watched_steps_ > 0 || grown())) return {};
  for_precise_values(parameters_, parameters_.all(), [&](const Indices&, const auto& values) {
    std::ranges::copy(kernels::read_checksums(values, parameters_.device()),
                      std::back_inserter(checksums_));
  });
  return Vote::of(hash_all(checksums_));
}

bool DriftGuard::agree_after_replacement() {
  replaced_ = true;
  // State that cannot be compared shows in the weights after an update.
  watch();
  return agree();
}

bool DriftGuard::agree() {
  if (checksums_.empty()) vote(true);
  return channel_.all_equal(hash_all(checksums_));
}

void DriftGuard::accept() {
  first_step_ = replaced_ = realigned_ = false;
  aligned_ = parameters_.size();
}

void DriftGuard::realign(std::int64_t steps, bool forward_writes) {
  const DivergenceError difference = explain_weights(channel_, parameters_, checksums_);
  const bool first = std::exchange(first_step_, false);
  // Whatever made them differ may do so again.
  watch();
  if (!std::exchange(replaced_, false) && !first && !grown()) {
    throw(forward_writes || realigned_ ? written_in_forward : drifted)(difference, steps);
  }
  realigned_ = true;
  copy_from_main();
  if (channel_.rank() != 0) return;
  channel_.log(
      c10::str(difference.what(),
               first ? " at the first step, as after data-dependent initialisation or any other "
                       "forward that writes to weights"
                     : " after parameters were added or replaced",
               "; all ranks take rank 0's values and this step is skipped. To avoid that, ",
               first ? "run an initialising forward inside initialize()"
                     : "call initialize() after the change"));
}

void DriftGuard::compare(const Call& call, std::int64_t steps) {
  // Equal memory needs no decoding. Ranks may also keep equal masters in different forms.
  const Vote own = channel_.size() > 1 ? vote_on_memory(parameters_) : Vote();
  if (channel_.meet_with(call, [&] { return own; }).unanimous()) return;
  vote(true);
  if (agree()) return;
  throw drifted(explain_weights(channel_, parameters_, checksums_), steps);
}

}  // namespace lockstep::detail
