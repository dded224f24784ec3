#include "step_header.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/text.h>

#include <limits>

#include "backend/backends.h"
#include "guards.h"

namespace lockstep::detail {
namespace {

std::uint64_t machine_hash(c10::Device device) {
  if (device.is_cuda()) return Hash().add(gpu_kind(device)).value();
  return Hash().add(at::get_cpu_capability()).add(at::get_num_threads()).value();
}

/// A rank may not have seen a parameter being unfrozen yet, or ever if it has joined.
void unite_layouts(Channel& channel, Workspace& work) {
  if (channel.all_equal(work.parameters.size())) {
    // The last entry says whether any rank has begun to keep its gradients in fp32.
    std::vector<std::int64_t> wanted(work.parameters.size() + 1);
    wanted.back() = work.layout.options().fp32 ? 1 : 0;
    for (const std::size_t i : work.layout.managed()) wanted[i] = 1;
    channel.reduce_numbers(wanted, ReduceOp::max);
    Indices indices;
    for (std::size_t i = 0; i < work.parameters.size(); ++i) {
      if (wanted[i] != 0) indices.push_back(i);
    }
    work.set_fp32_gradients(wanted.back() != 0);
    work.manage(indices);
    if (channel.all_equal(work.layout.hash())) return;
  }
  explain_lines(channel, describe_setup(work), true, "in their parameters",
                "add, replace or resize a parameter on all ranks alike, before the same backward");
}

/// An averaged gradient holds every rank's share, so all ranks that could see it must have done the
/// same to it. Ranks that only served the round go along with them.
void unite_changes(Channel& channel, Workspace& work, bool only_served, Verdict& verdict) {
  const Indices& managed = work.layout.managed();
  // The maximum of ~x gives the minimum of x. The last entry says whether any rank only served.
  std::vector<std::int64_t> bounds(2 * managed.size() + 1,
                                   std::numeric_limits<std::int64_t>::min());
  for (std::size_t k = 0; k < managed.size() && !only_served; ++k) {
    bounds[2 * k] = work.auditor.change(managed[k]);
    bounds[2 * k + 1] = ~bounds[2 * k];
  }
  bounds.back() = only_served ? 1 : 0;
  channel.reduce_numbers(bounds, ReduceOp::max);

  for (std::size_t k = 0; k < managed.size(); ++k) {
    const std::int64_t change = bounds[2 * k];
    require(change == ~bounds[2 * k + 1] && (change < kFirstEdit || bounds.back() == 0),
            "the averaged gradient of '", work.parameters[managed[k]].name, "' was ",
            change >= kFirstEdit ? "edited" : "discarded",
            " on some ranks but not in the same way on all; to leave a batch out, skip its "
            "backward, and to edit gradients, call finalize_gradients() first on all ranks");
    if (only_served && change == kDropped) verdict.to_drop.push_back(managed[k]);
    if (only_served && change == kZeroed) verdict.to_zero.push_back(managed[k]);
  }
  work.auditor.forget_changes();
}

}  // namespace

StepHeader make_step_header(const Channel& channel, const Workspace& work,
                            const StepSummary& summary) {
  StepHeader header{
      .summary = summary,
      .layout = Vote::of(work.layout.hash()),
      .machine = Vote::of(machine_hash(channel.device())),
      .problems = !work.auditor.problem().empty(),
      .changed = work.auditor.has_changes(),
      .joined = channel.joined(),
      .joined_final = (channel.joined() || summary.followed != 0) && summary.is_final != 0};
  if (header.joined_final != 0) {
    header.summary = {.gradient_hooks = summary.gradient_hooks,
                      .later_hooks = summary.later_hooks,
                      .forward_writes = summary.forward_writes,
                      .failed_save = summary.failed_save};
  }
  header.contributors = header.summary.tally.units > 0;
  return header;
}

void reconcile(Channel& channel, Workspace& work, const StepHeader& own, const StepHeader& sum,
               Verdict& verdict) {
  if (sum.problems > 0) {
    const int first = channel.lowest_rank(own.problems != 0);
    throw UsageError((sum.problems < channel.size() ? c10::str("on rank ", first, ", ") : "") +
                     channel.broadcast_text(work.auditor.problem(), first));
  }
  require(sum.summary.is_final == 0 || sum.summary.is_final + sum.joined_final == channel.size(),
          "some ranks discarded their final gradients and others kept them; after "
          "finalize_gradients(), all ranks either call step() or zero_grad()");
  if (!sum.layout.unanimous()) unite_layouts(channel, work);
  if (sum.changed > 0) {
    unite_changes(channel, work, !work.gradients.visible() && own.changed + own.contributors == 0,
                  verdict);
  }
}

}  // namespace lockstep::detail
