#include "alignment.h"

#include <ATen/ops/empty.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/text.h>
#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/training/detail/optimizers.h>

#include <algorithm>

#include "guards.h"

namespace lockstep::detail {
namespace {

/// The optimizer's save() and load() are the host's code too, and may throw.
void copy_archive(const World& world, torch::optim::Optimizer& optimizer, int root) {
  Channel& channel = WorldAccess::channel(world);
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (const std::exception&) {
      channel.log("an optimizer's state could not be copied: " +
                  message_of(std::current_exception()));
    }
  };
  at::Tensor bytes = at::empty({0}, c10::kByte);
  if (world.rank() == root) attempt([&] { bytes = save_archive(optimizer); });
  bytes.resize_({channel.reduce_number(bytes.numel(), ReduceOp::max)});
  broadcast_tensors(world, {bytes}, root);
  if (world.rank() == root || bytes.numel() == 0) return;
  attempt([&] {
    if (!is_empty_archive(bytes)) load_archive(optimizer, bytes, world.device());
  });
}

}  // namespace

bool copy_options(Channel& channel, const Parameters& parameters, int root) {
  auto values = read_options(parameters.optimizers());
  if (!channel.all_equal(Hash().add(values.size()).add(parameters.grouping_hash()).value())) {
    return false;
  }
  std::string bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  bytes = channel.broadcast_text(bytes, root);
  std::copy(bytes.begin(), bytes.end(), reinterpret_cast<char*>(values.data()));
  write_options(parameters.optimizers(), values);
  return true;
}

void copy_final_gradients(const World& world, Workspace& work, int root) {
  const Indices& managed = work.layout.managed();
  std::vector<std::int64_t> present(managed.size());
  for (std::size_t k = 0; k < managed.size() && world.rank() == root; ++k) {
    present[k] = work.gradients.slot(managed[k]).present() ? 1 : 0;
  }
  WorldAccess::channel(world).reduce_numbers(present, ReduceOp::sum);
  std::vector<at::Tensor> gradients;
  for (std::size_t k = 0; k < managed.size(); ++k) {
    present[k] != 0 ? work.gradients.show_written(managed[k]) : work.gradients.drop(managed[k]);
    if (present[k] != 0) gradients.push_back(work.gradients[managed[k]]);
  }
  broadcast_tensors(world, gradients, root);
}

void copy_buffers(const World& world, const Parameters& parameters, const Ledger& own,
                  const Ledger& sum) {
  if (parameters.buffers().empty()) return;
  const bool all_alike = sum.contributors == 0 || sum.contributors == world.size();
  const int root = all_alike ? 0 : WorldAccess::channel(world).lowest_rank(own.contributors != 0);
  broadcast_tensors(world, tensors_of(parameters.buffers()), root);
}

void copy_from_sound_rank(const World& world, const Parameters& parameters, bool failed,
                          bool stale_options, std::vector<at::Tensor> masters,
                          const Optimizers& optimizers) {
  if (world.size() == 1) return;
  Channel& channel = WorldAccess::channel(world);
  const auto best = [&](int flaw) {
    const int key = flaw * world.size() + world.rank();
    return static_cast<int>(channel.reduce_number(key, ReduceOp::min) % world.size());
  };
  const int flaw = failed ? 2 : channel.joined() ? 1 : 0;
  const int root = best(flaw);
  // Other differences are for the next step to name.
  if (!channel.all_equal(hash_shapes(parameters.parameters()) + masters.size())) return;
  std::ranges::copy(tensors_of(parameters.parameters()), std::back_inserter(masters));
  broadcast_weights(world, masters, root);
  for (torch::optim::Optimizer& optimizer : optimizers) copy_archive(world, optimizer, root);
  copy_options(channel, parameters, best(stale_options ? 3 : flaw));
}

}  // namespace lockstep::detail
