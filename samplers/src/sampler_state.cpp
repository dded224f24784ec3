#include "sampler_state.h"

#include <lockstep/samplers/random_stream.h>

#include <charconv>
#include <limits>
#include <sstream>

namespace lockstep::samplers {
namespace {

[[noreturn]] void refuse_malformed() {
  throw CheckpointError("the sampler's state is malformed");
}

std::string read_value(std::istream& words, const std::string& key) {
  std::string word;
  if (!(words >> word) || !word.starts_with(key + "=")) refuse_malformed();
  return word.substr(key.size() + 1);
}

int64_t as_count(const std::string& text) {
  int64_t count = -1;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  if (count < 0 || count == std::numeric_limits<int64_t>::max() || *end != '\0') refuse_malformed();
  return count;
}

const char* name_of(Remainder remainder) {
  if (remainder == Remainder::exact) return "exact";
  return remainder == Remainder::pad ? "pad" : "drop";
}

}  // namespace

std::string describe_order(const SamplerOptions& options) {
  RandomStream digest(0);
  for (const int64_t length : options.lengths) digest = digest.fork(length);
  const bool buckets = !options.lengths.empty();
  return "version=1 size=" + std::to_string(options.dataset_size) +
         " global_batch_size=" + std::to_string(options.global_batch_size) +
         " seed=" + std::to_string(options.seed) + " shuffle=" + (options.shuffle ? "on" : "off") +
         " remainder=" + name_of(options.remainder) +
         " match_python=" + (options.match_python ? "on" : "off") +
         " lengths=" + (buckets ? "hash:" + std::to_string(digest()) : "none") +
         " batches_per_bucket=" + (buckets ? std::to_string(options.batches_per_bucket) : "none");
}

std::string format_state(const std::string& order, Position position) {
  return order + " epoch=" + std::to_string(position.epoch) +
         " batch=" + (position.batch == Position::kEnd ? "end" : std::to_string(position.batch));
}

Position parse_state(const std::string& order, const std::string& state) {
  std::istringstream ours(order);
  std::istringstream theirs(state);
  for (std::string word; ours >> word;) {
    const std::string key = word.substr(0, word.find('='));
    const std::string saved = key + "=" + read_value(theirs, key).substr(0, 40);
    if (saved == word) continue;
    throw CheckpointError("the sampler was saved with " + saved + ", and now has " + word + "; " +
                          (key == "version" ? "use a newer Lockstep"
                                            : "resume with the same data and options, or load the "
                                              "weights alone"));
  }
  Position position;
  position.epoch = as_count(read_value(theirs, "epoch"));
  const std::string batch = read_value(theirs, "batch");
  position.batch = batch == "end" ? Position::kEnd : as_count(batch);
  if (std::string extra; theirs >> extra) refuse_malformed();
  return position;
}

}  // namespace lockstep::samplers
