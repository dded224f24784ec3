#include "weight_swaps.h"

#include <lockstep/core/detail/any_layout.h>
#include <lockstep/core/detail/tensors.h>

namespace lockstep::detail {

Scope WeightSwaps::swap_in(Values values, Buffers buffers) {
  take_out();
  const auto swap = swaps_.insert(swaps_.end(), {std::move(values), std::move(buffers)});
  put_in();
  return undo([this, swap] { swaps_.erase(swap); });
}

Scope WeightSwaps::suspend() {
  take_out();
  ++suspended_;
  return undo([this] { --suspended_; });
}

void WeightSwaps::forget_buffers() {
  for (Swap& swap : swaps_) swap.computed.clear();
}

Scope WeightSwaps::undo(std::function<void()> change) {
  return Scope([this, change = std::move(change), alive = std::weak_ptr(alive_)] {
    if (alive.expired()) return;
    take_out();
    change();
    put_in();
  });
}

WeightSwaps::Buffers WeightSwaps::read_buffers() const {
  Buffers values;
  for (const NamedTensor& buffer : ModelScan(parameters_.models()).buffers) {
    values[buffer.name] = buffer.tensor.detach().clone();
  }
  return values;
}

void WeightSwaps::write_buffers(const Buffers& values, bool any_shape) const {
  if (values.empty()) return;
  for (const NamedTensor& buffer : ModelScan(parameters_.models()).buffers) {
    const auto found = values.find(buffer.name);
    if (found != values.end() && buffer.takes(found->second, any_shape)) {
      assign(buffer.tensor, found->second);
    }
  }
}

void WeightSwaps::write(const at::Tensor& parameter, const at::Tensor& value) {
  // A frozen weight with a new version would count as one that the host writes to.
  const auto index = parameters_.index_of(parameter);
  const bool trained = index && parameters_[*index].is_trained();
  stamps_ -= stamp_of(parameter);
  (trained ? parameter.detach() : parameter.variable_data()).copy_(value);
  stamps_ += stamp_of(parameter);
}

void WeightSwaps::take_out() {
  if (!trained_) return;
  const Swap trained = *std::exchange(trained_, std::nullopt);
  swaps_.back().computed = read_buffers();
  for (auto pair = trained.values.rbegin(); pair != trained.values.rend(); ++pair) {
    // The host may have given it data of another shape meanwhile.
    if (pair->first.sizes() == pair->second.sizes()) write(pair->first, pair->second);
  }
  write_buffers(trained.buffers, true);
}

void WeightSwaps::put_in() {
  if (!active()) return;
  Swap& trained = trained_.emplace(Swap{{}, read_buffers()});
  for (const Swap& swap : swaps_) {
    for (const auto& [parameter, value] : swap.values) {
      // A load may have taken it back to a shape for which there is no such value.
      if (parameter.sizes() != value.sizes()) continue;
      trained.values.emplace_back(parameter, parameter.detach().clone());
      write(parameter, value);
    }
    write_buffers(swap.buffers, false);
    write_buffers(swap.computed, true);
  }
}

}  // namespace lockstep::detail
