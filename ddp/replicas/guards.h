#pragma once

// Compares what ranks must share, and names the first difference. The `explain` functions are
// collective, and run only once a vote has shown one.

#include <lockstep/training/detail/step/peers.h>
#include <lockstep/training/options.h>

#include <string>
#include <vector>

#include "protocol/channel.h"

namespace lockstep::detail {

/// The tensors' types and shapes, as a line each and as a quick hash.
std::vector<std::string> describe_shapes(const char* kind, const std::vector<NamedTensor>& entries);
std::uint64_t hash_shapes(const std::vector<NamedTensor>& entries);

/// One line for each fact that ranks must share at start-up.
std::vector<std::string> describe_setup(const Workspace& work);
/// One line for each optimizer option and each parameter's group.
std::vector<std::string> describe_optimizers(const Parameters& parameters);
/// Changes with any of those lines.
std::uint64_t hash_optimizers(const Parameters& parameters);

/// One line for the optimizer's state of each parameter that was ever replaced or resized.
std::vector<std::string> describe_revised(
    const Parameters& parameters,
    const std::function<bool(const torch::optim::Optimizer&)>& with_values);

/// Which parameters have a gradient, in the same two forms.
std::vector<std::string> describe_presence(const Workspace& work);
std::uint64_t hash_presence(const Workspace& work);

/// Collective, after a header. Throws DivergenceError if two ranks give one name different values.
void require_same_settings(Channel& channel, const SharedSettings& settings,
                           const std::string& when);

/// The same unless the ranks' samplers share out the same batches.
void require_one_batch(Channel& channel, const SamplerReport& own, const std::string& when);

/// Collective. Meets in `call`, and goes on to explain_lines() unless all ranks have these lines.
void require_same(Channel& channel, const std::vector<std::string>& lines, const Call& call,
                  const std::string& when, const std::string& remedy);

/// Throws DivergenceError with the first line that differs between the ranks that `vote`.
[[noreturn]] void explain_lines(Channel& channel, const std::vector<std::string>& lines, bool vote,
                                const std::string& when, const std::string& remedy);

/// Names the first parameter that differs, and the ranks that are in the minority on it.
DivergenceError explain_weights(Channel& channel, const Parameters& parameters,
                                const std::vector<std::int64_t>& checksums);

}  // namespace lockstep::detail
