// Compares the samplers that the ranks train on. See Note [Feeds].

#include <lockstep/core/detail/message.h>
#include <lockstep/core/detail/text.h>

#include <algorithm>
#include <sstream>

#include "guards.h"

namespace lockstep::detail {
namespace {

using Sampler = decltype(SamplerReport::samplers)::value_type;

std::pair<std::string, std::string> first_words_to_differ(const Sampler& one,
                                                          const Sampler& other) {
  std::istringstream ours(c10::str(std::get<0>(one), " rank=", std::get<1>(one)));
  std::istringstream theirs(c10::str(std::get<0>(other), " rank=", std::get<1>(other)));
  std::string a, b;
  while (ours >> a && theirs >> b && a == b) {
  }
  return {a, b};
}

}  // namespace

void require_one_batch(Channel& channel, const SamplerReport& own, const std::string& when) {
  std::vector<SamplerReport> all;
  for (const std::string& text :
       channel.gather_texts(to_message(std::pair(own.samplers, own.epochs)))) {
    SamplerReport& theirs = all.emplace_back();
    std::tie(theirs.samplers, theirs.epochs) =
        from_message<std::pair<decltype(own.samplers), decltype(own.epochs)>>(text);
  }
  // Each rank is held against the next that has a sampler, all around.
  std::vector<int> ranks;
  for (int r = 0; r < std::ssize(all); ++r) {
    if (!all[r].samplers.empty()) ranks.push_back(r);
  }
  for (std::size_t k = 0; k < ranks.size() && ranks.size() > 1; ++k) {
    const int rank = ranks[k], next = ranks[(k + 1) % ranks.size()];
    const auto refuse = [&](const auto&... parts) {
      throw DivergenceError(c10::str("the ranks differ ", when, ": rank ", rank, parts...),
                            {std::max(rank, next)});
    };
    for (const Sampler& sampler : all[rank].samplers) {
      const auto is_twin = [&](const Sampler& other) {
        return std::get<0>(other) == std::get<0>(sampler) &&
               std::get<1>(other) != std::get<1>(sampler);
      };
      const auto& others = all[next].samplers;
      if (!std::get<2>(sampler) || std::ranges::any_of(others, is_twin)) continue;
      const auto [ours, theirs] = first_words_to_differ(
          sampler, *std::ranges::max_element(others, {},
                                             [](const Sampler& one) { return std::get<2>(one); }));
      refuse(" trains on a sampler with ", ours, ", and rank ", next, " has one with ", theirs,
             ", so they would repeat and miss items; give each its own rank, and otherwise the "
             "same options");
    }
    const auto &ours = all[rank].epochs, &theirs = all[next].epochs;
    if (ours.empty() || theirs.empty() || ours == theirs) continue;
    refuse(" is in epoch ", c10::Join(" and ", ours), " of its sampler, and rank ", next,
           " in epoch ", c10::Join(" and ", theirs),
           ", since a rank had no item in the last batch. Write `for (auto& batch : "
           "sampler.batches(*loader))`, which gives that rank an empty one");
  }
}

}  // namespace lockstep::detail
