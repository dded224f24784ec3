#include "ledger.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <lockstep/kernels/detail/hash.h>
#include <lockstep/kernels/detail/text.h>

#include <limits>

#include "guards.h"

namespace lockstep::detail {
namespace {

std::uint64_t cpu_hash() {
  return Hash().add(at::get_cpu_capability()).add(at::get_num_threads()).value();
}

[[noreturn]] void refuse_step(GradientStore& store, const std::string& problem) {
  store.clear();
  throw UsageError(problem);
}

/// A rank may not have seen a parameter being unfrozen yet, or ever if it has joined.
void unite_layouts(Channel& channel, const ParameterSet& parameters, GradientStore& store) {
  if (channel.all_equal(parameters.size())) {
    std::vector<std::int64_t> wanted(parameters.size());
    for (const std::size_t i : store.managed()) wanted[i] = 1;
    channel.reduce_numbers(wanted, ReduceOp::max);
    std::vector<std::size_t> indices;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i] != 0) indices.push_back(i);
    }
    store.manage(indices);
    if (channel.all_equal(store.layout_hash())) return;
  }
  store.clear();
  explain_lines(channel, describe_setup(parameters, {}), true, "in their parameters",
                "add a parameter on all ranks, before the same backward");
}

/// An averaged gradient holds every rank's share, so all ranks that could see it must have done the
/// same to it. Ranks that only served the round go along with them.
void unite_changes(Channel& channel, const ParameterSet& parameters, GradientStore& store) {
  const auto& managed = store.managed();
  // The maximum of ~x gives the minimum of x. The last entry says whether any rank only served.
  std::vector<std::int64_t> bounds(2 * managed.size() + 1,
                                   std::numeric_limits<std::int64_t>::min());
  for (std::size_t k = 0; k < managed.size() && store.involved(); ++k) {
    bounds[2 * k] = store.slot(managed[k]).change;
    bounds[2 * k + 1] = ~bounds[2 * k];
  }
  bounds.back() = store.involved() ? 0 : 1;
  channel.reduce_numbers(bounds, ReduceOp::max);

  const bool follows = !store.involved();
  for (std::size_t k = 0; k < managed.size(); ++k) {
    const std::int64_t change = bounds[2 * k];
    if (change != ~bounds[2 * k + 1] || (change >= kFirstEdit && bounds.back() > 0)) {
      refuse_step(store,
                  c10::str("the averaged gradient of '", parameters[managed[k]].name, "' was ",
                           change >= kFirstEdit ? "edited" : "discarded",
                           " on some ranks but not in the same way on all; to leave a batch out, "
                           "skip its backward, and to edit gradients, call finalize_gradients() "
                           "first on all ranks"));
    }
    if (follows && change != kUnchanged) store.follow(managed[k], static_cast<Change>(change));
  }
  store.forget_changes();
}

}  // namespace

Ledger read_ledger(const Channel& channel, GradientStore& store) {
  store.refresh();
  store.audit();
  const bool idle = channel.joined() && store.is_final();
  const Tally tally = idle ? Tally{} : store.tally();
  return {.layout = Vote::of(store.layout_hash()),
          .machine = Vote::of(channel.device().is_cpu() ? cpu_hash() : 0),
          .tally = tally,
          .problems = store.problem().empty() ? 0 : 1,
          .touched = store.touched() ? 1 : 0,
          .edited = store.edited() && !idle ? 1 : 0,
          .local = store.any_local() && !idle ? 1 : 0,
          .finalized = store.is_final() && !idle ? 1 : 0,
          .finalized_joined = idle ? 1 : 0,
          .contributors = tally.units > 0 ? 1 : 0,
          .joined = channel.joined() ? 1 : 0};
}

void reconcile(Channel& channel, const ParameterSet& parameters, GradientStore& store,
               const Ledger& sum) {
  if (sum.problems > 0) {
    const int first = channel.lowest_rank(!store.problem().empty());
    refuse_step(store, (sum.problems < channel.size() ? c10::str("on rank ", first, ", ") : "") +
                           channel.broadcast_text(store.problem(), first));
  }
  if (sum.finalized == 0 && store.is_final()) store.clear();
  if (sum.finalized != 0 && sum.finalized + sum.finalized_joined != channel.size()) {
    refuse_step(store,
                "some ranks discarded their final gradients and others kept them; after "
                "finalize_gradients(), all ranks either call step() or zero_grad()");
  }
  if (!sum.layout.unanimous()) unite_layouts(channel, parameters, store);
  if (sum.touched > 0) unite_changes(channel, parameters, store);
}

}  // namespace lockstep::detail
