#include "fold.h"

#include <ATen/ops/empty.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/passes.h>

#include <numeric>

namespace lockstep::detail {
namespace {

c10::ScalarType wire_type(const Workspace& work, std::size_t index) {
  const auto own = work.layout[index].dtype;
  const PluginOptions& options = work.config.options;
  // A share may be the sum of several backward passes, which one rank would not round.
  const bool widens = options.fp32_gradients || options.shares > 0;
  return own == c10::kDouble ? own
                             : options.distributed.wire_dtype.value_or(widens ? c10::kFloat : own);
}

std::int64_t bytes_in(std::int64_t elements, c10::ScalarType dtype) {
  return elements * static_cast<std::int64_t>(c10::elementSize(dtype));
}

}  // namespace

void add_in_order(std::vector<kernels::Flow> flows, int pieces, std::int64_t stride,
                  c10::Device device) {
  std::erase_if(flows, [](const kernels::Flow& flow) { return flow.size == 0; });
  for (int piece = 0; piece < pieces; ++piece) {
    kernels::blend(flows, {}, device);
    for (kernels::Flow& flow : flows) {
      flow.from = static_cast<const char*>(flow.from) + stride;
      flow.onto = flow.to;
    }
  }
}

Fold::Fold(Channel& channel, Workspace& work, const Indices& members, bool has_sums)
    : channel_(channel), work_(work) {
  const Layout& layout = work.layout;
  std::vector<std::int64_t> sizes(channel.size());
  for (int rank = 0; rank < channel.size(); ++rank) {
    for (const std::size_t i : members)
      sizes[rank] += bytes_in(padded(layout.part(i, rank).size), wire_type(work, i));
  }
  const auto bytes = at::dtype(c10::kByte).device(work.parameters.device());
  sent_ = at::empty({std::reduce(sizes.begin(), sizes.end())}, bytes);
  received_ = at::empty({sizes[channel.rank()] * channel.size()}, bytes);

  std::vector<at::Tensor> wholes;
  for (auto* next = static_cast<char*>(received_.data_ptr()); const std::size_t i : members) {
    const Gradients::Slot& slot = work.gradients.slot(i);
    const auto sum_type = kernels::type_of(slot.part.scalar_type());
    const bool adds = has_sums || slot.has_average() || slot.in_round();
    sums_.push_back({.from = next,
                     .onto = adds ? slot.part.data_ptr() : nullptr,
                     .to = slot.part.data_ptr(),
                     .size = slot.part.numel(),
                     .from_type = kernels::type_of(wire_type(work, i)),
                     .onto_type = sum_type,
                     .to_type = sum_type});
    next += bytes_in(padded(slot.part.numel()), wire_type(work, i));
    wholes.push_back(work.gradients.hand_in(i));
  }

  std::vector<kernels::Flow> packed;
  auto* next = static_cast<char*>(sent_.data_ptr());
  for (int rank = 0; rank < channel.size(); ++rank) {
    for (std::size_t k = 0; k < members.size(); ++k) {
      const auto [begin, size] = layout.part(members[k], rank);
      const auto put = [&](const at::Tensor& source, std::int64_t first, std::int64_t count) {
        if (count == 0) return;
        kernels::Flow& flow = packed.emplace_back(kernels::Flow{.to = next,
                                                                .size = count,
                                                                .onto_type = sums_[k].onto_type,
                                                                .to_type = sums_[k].from_type});
        next += bytes_in(count, wire_type(work, members[k]));
        if (!source.defined()) return;
        flow.from = static_cast<char*>(source.data_ptr()) + bytes_in(first, source.scalar_type());
        flow.from_type = kernels::type_of(source.scalar_type());
      };
      put(wholes[k], begin, size);
      put({}, 0, padded(size) - size);
    }
  }
  {
    const Scope in_turn = work.gradients.streams().take_turn();
    kernels::blend(packed, {}, sent_.device());
  }
  if (sent_.numel() > 0) transfer_ = channel.start_all_to_all(received_, sent_, sizes);
}

void Fold::finish(int ranks) {
  if (transfer_) channel_.wait(std::move(transfer_));
  const Scope in_turn = work_.gradients.streams().take_turn();
  add_in_order(std::move(sums_), ranks, received_.numel() / channel_.size(), received_.device());
}

}  // namespace lockstep::detail
