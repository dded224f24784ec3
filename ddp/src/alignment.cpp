#include "alignment.h"

#include <lockstep/ddp/detail/exchange.h>
#include <lockstep/kernels/detail/hash.h>
#include <lockstep/kernels/detail/optimizer_options.h>

#include <algorithm>

namespace lockstep::detail {

bool copy_options(Channel& channel, const ParameterSet& parameters, int root) {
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

void copy_final_gradients(const World& world, GradientStore& store, int root) {
  const auto& managed = store.managed();
  std::vector<std::int64_t> present(managed.size());
  for (std::size_t k = 0; k < managed.size() && world.rank() == root; ++k) {
    present[k] = store.slot(managed[k]).present ? 1 : 0;
  }
  WorldAccess::channel(world).reduce_numbers(present, ReduceOp::sum);
  std::vector<at::Tensor> gradients;
  for (std::size_t k = 0; k < managed.size(); ++k) {
    store.set_final_presence(managed[k], present[k] != 0);
    if (present[k] != 0) gradients.push_back(store.gradient(managed[k]));
  }
  broadcast_tensors(world, gradients, root);
}

void copy_buffers(const World& world, const ParameterSet& parameters, const GradientStore& store,
                  const Ledger& sum) {
  if (parameters.buffers().empty()) return;
  const bool all_alike = sum.contributors == 0 || sum.contributors == world.size();
  const int root = all_alike ? 0 : WorldAccess::channel(world).lowest_rank(store.tally().units > 0);
  broadcast_tensors(world, tensors_of(parameters.buffers()), root);
}

}  // namespace lockstep::detail
