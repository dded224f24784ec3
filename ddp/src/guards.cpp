#include "guards.h"

#include <lockstep/kernels/detail/hash.h>
#include <lockstep/kernels/detail/host_checksums.h>
#include <lockstep/kernels/detail/optimizer_options.h>
#include <lockstep/kernels/detail/text.h>

#include <algorithm>
#include <map>

#include "net/ranks.h"

namespace lockstep::detail {
namespace {

/// The ranks that disagree with the most common value, and a rank that holds it. In a tie the
/// lowest rank is right. Empty values abstain.
std::pair<std::vector<int>, int> find_dissenters(const std::vector<std::string>& values) {
  std::map<std::string, int> counts;
  for (const auto& value : values) counts[value] += value.empty() ? 0 : 1;
  int leader = 0;
  for (int r = 0; r < std::ssize(values); ++r) {
    if (counts[values[r]] > counts[values[leader]]) leader = r;
  }
  std::vector<int> dissenters;
  for (int r = 0; r < std::ssize(values); ++r) {
    if (!values[r].empty() && values[r] != values[leader]) dissenters.push_back(r);
  }
  return {dissenters, leader};
}

/// The first position at which the voting ranks' values differ, without gathering them all.
std::size_t first_difference(Channel& channel, const std::vector<std::int64_t>& values, bool vote) {
  const auto length = channel.reduce_number(vote ? std::ssize(values) : 0, ReduceOp::max);
  // The maximum of ~x gives the minimum of x.
  std::vector<std::int64_t> bounds(2 * length, std::numeric_limits<std::int64_t>::min());
  for (std::int64_t i = 0; i < length && vote; ++i) {
    bounds[2 * i] = i < std::ssize(values) ? values[i] : 0;
    bounds[2 * i + 1] = ~bounds[2 * i];
  }
  channel.reduce_numbers(bounds, ReduceOp::max);
  std::int64_t i = 0;
  while (i < length && bounds[2 * i] == ~bounds[2 * i + 1]) ++i;
  return i;
}

std::string describe_tensor(const char* kind, const NamedTensor& entry) {
  const at::Tensor& tensor = entry.tensor;
  return c10::str(kind, " '", entry.name, "' = ", tensor.scalar_type(), ' ', tensor.sizes());
}

}  // namespace

std::vector<std::string> describe_shapes(const char* kind,
                                         const std::vector<NamedTensor>& entries) {
  std::vector<std::string> lines;
  lines.reserve(entries.size());
  for (const auto& entry : entries) lines.push_back(describe_tensor(kind, entry));
  return lines;
}

std::uint64_t hash_shapes(const std::vector<NamedTensor>& entries) {
  Hash hash;
  for (const auto& entry : entries) {
    hash.add(static_cast<std::uint64_t>(entry.tensor.scalar_type())).add(entry.tensor.dim());
    for (const std::int64_t size : entry.tensor.sizes()) hash.add(size);
  }
  return hash.value();
}

std::vector<std::string> describe_optimizers(const ParameterSet& parameters) {
  std::vector<std::string> lines;
  const auto names = option_names(parameters.optimizers());
  const auto values = read_options(parameters.optimizers());
  for (std::size_t i = 0; i < names.size(); ++i)
    lines.push_back(names[i] + " = " + exact(values[i]));
  for (const auto& parameter : parameters.parameters()) {
    lines.push_back(parameter.optimizer < 0 ? c10::str("'", parameter.name, "' in no optimizer")
                                            : c10::str("'", parameter.name, "' in group ",
                                                       c10::Join(" and ", parameter.groups),
                                                       " of optimizer ", parameter.optimizer));
  }
  return lines;
}

std::vector<std::string> describe_setup(const ParameterSet& parameters,
                                        const ddp::Options& options) {
  std::vector<std::string> lines{
      c10::str("bucket_bytes = ", options.bucket_bytes),
      c10::str("overlap = ", options.overlap),
      c10::str("wire_dtype = ", options.wire_dtype ? c10::toString(*options.wire_dtype) : "unset"),
      c10::str("broadcast_buffers = ", options.broadcast_buffers),
      c10::str("checksum_every = ", options.checksum_every),
      c10::str("report_unused_at = ", options.report_unused_at)};
  for (const auto& parameter : parameters.parameters()) {
    const at::Tensor& tensor = parameter.tensor;
    // Gradients are summed in memory order.
    lines.push_back(describe_tensor("parameter", parameter) +
                    (tensor.is_contiguous() ? "" : c10::str(" with strides ", tensor.strides())) +
                    (tensor.requires_grad() ? "" : ", frozen"));
  }
  for (auto& line : describe_shapes("buffer", parameters.buffers()))
    lines.push_back(std::move(line));
  for (const torch::optim::Optimizer& optimizer : parameters.optimizers()) {
    lines.push_back(c10::str("optimizer ", type_name(optimizer), " with state for ",
                             optimizer.state().size(), " parameters"));
  }
  for (auto& line : describe_optimizers(parameters)) lines.push_back(std::move(line));
  return lines;
}

void explain_lines(Channel& channel, const std::vector<std::string>& lines, bool vote,
                   const std::string& when, const std::string& remedy) {
  std::vector<std::int64_t> hashes;
  hashes.reserve(lines.size());
  for (const auto& line : lines)
    hashes.push_back(static_cast<std::int64_t>(Hash().add(line).value()));
  const std::size_t index = first_difference(channel, hashes, vote);
  const std::string own = index < lines.size() ? lines[index] : "nothing in its place";
  const auto all = channel.gather_texts(vote ? own : "");
  const auto [dissenters, leader] = find_dissenters(all);
  const int other = dissenters.empty() ? leader : dissenters.front();
  throw DivergenceError(c10::str("the ranks differ ", when, ": rank ", leader, " has ", all[leader],
                                 ", but rank ", other, " has ", all[other], "; ", remedy),
                        dissenters);
}

std::vector<std::int64_t> weight_checksums(const ParameterSet& parameters) {
  std::vector<at::Tensor> weights;
  weights.reserve(parameters.size());
  for (const auto& parameter : parameters.parameters()) weights.push_back(parameter.tensor);
  return kernels::host_checksums(std::move(weights), parameters.device());
}

DivergenceError explain_weights(Channel& channel, const ParameterSet& parameters,
                                const std::vector<std::int64_t>& checksums) {
  const std::size_t index = first_difference(channel, checksums, true);
  const bool known = index < checksums.size();
  const auto [dissenters, leader] =
      find_dissenters(channel.gather_texts(known ? std::to_string(checksums[index]) : "none"));
  return {c10::str("parameter '", known ? parameters[index].name : "?", "' on ",
                   name_ranks(dissenters), " differs from rank ", leader, "'s"),
          dissenters};
}

void UnusedReport::observe() {
  if (remaining_ == 0) return;
  seen_.resize(parameters_.size(), Seen::nothing);
  std::vector<std::size_t> doubtful;
  std::vector<kernels::Segment> segments;
  for (const std::size_t i : store_.managed()) {
    if (!store_.slot(i).present || seen_[i] == Seen::values) continue;
    const at::Tensor& gradient = store_.gradient(i);
    const auto type = kernels::type_of(gradient.scalar_type());
    doubtful.push_back(i);
    segments.push_back({.grad = gradient.data_ptr(),
                        .size = gradient.numel(),
                        .grad_type = type,
                        .weight_type = type});
  }
  if (!segments.empty()) {
    const at::Tensor norms = kernels::Passes(parameters_.device()).norms(segments).cpu();
    for (std::size_t k = 0; k < doubtful.size(); ++k) {
      seen_[doubtful[k]] = norms.const_data_ptr<double>()[k] == 0 ? Seen::zeros : Seen::values;
    }
  }
  if (--remaining_ == 0) report();
}

void UnusedReport::report() const {
  std::vector<std::string> without;
  std::vector<std::string> zeros;
  bool any = false;
  for (const std::size_t i : store_.managed()) {
    const NamedTensor& parameter = parameters_[i];
    if (seen_[i] == Seen::values) {
      any = true;
    } else if (parameter.tensor.numel() > 0 && parameter.tensor.requires_grad()) {
      (seen_[i] == Seen::zeros ? zeros : without).push_back(parameter.name);
    }
  }
  if (!any) {
    throw TrainingError(c10::str(
        "no parameter got a non-zero gradient in the first ", steps_,
        " steps; check that the optimizer was built from this model's parameters, that the loss "
        "depends on them, and that zero_grad() is not called between backward and step. If "
        "that is intended, as in a warm-up, set report_unused_at = 0"));
  }
  if (channel_.rank() != 0) return;
  constexpr std::size_t kListed = 500;
  if (!without.empty()) {
    channel_.log(c10::str(without.size(), " parameters got no gradient in the first ", steps_,
                          " steps, and are not updated: ", list_names(without, kListed)));
  }
  if (!zeros.empty()) {
    channel_.log(c10::str(zeros.size(), " parameters got only zero gradients in the first ", steps_,
                          " steps: ", list_names(zeros, kListed)));
  }
}

}  // namespace lockstep::detail
