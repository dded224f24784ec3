#pragma once

#include <nlohmann/json.hpp>

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "json_formats.h"

namespace lockstep::storage {

/// Parses JSON from a file that may be damaged. A first pass, which builds nothing, refuses what
/// would take too much stack or memory, and repeated keys, of which one would silently win.
class StrictJson final : public nlohmann::json::json_sax_t {
 public:
  /// Throws Fault.
  static nlohmann::json parse_object(std::string_view text) {
    // The parser would take it for the end of the text.
    if (text.find('\0') != std::string_view::npos) throw Fault("its JSON holds a zero byte");
    StrictJson check;
    nlohmann::json::sax_parse(text, &check);
    nlohmann::json root = nlohmann::json::parse(text);
    if (!root.is_object()) throw Fault("it does not hold a JSON object");
    return root;
  }

  bool null() override { return count_value(); }
  bool boolean(bool) override { return count_value(); }
  bool number_integer(number_integer_t) override { return count_value(); }
  bool number_unsigned(number_unsigned_t) override { return count_value(); }
  bool number_float(number_float_t, const string_t&) override { return count_value(); }
  bool string(string_t&) override { return count_value(); }
  bool binary(binary_t&) override { return count_value(); }
  bool start_object(size_t) override { return open(); }
  bool start_array(size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) {
      throw Fault("its JSON has the key " + in_quotes(name) + " twice");
    }
    return true;
  }

  bool parse_error(size_t position, const std::string&, const nlohmann::json::exception&) override {
    throw Fault("its JSON is malformed at byte " + std::to_string(position));
  }

 private:
  static constexpr size_t kMaxDepth = 3;
  static constexpr size_t kMaxValues = 4'000'000;

  bool count_value() {
    if (++values_ > kMaxValues) throw Fault("its JSON is over the limit of 4,000,000 values");
    return true;
  }
  bool open() {
    if (keys_.size() == kMaxDepth) throw Fault("its JSON is nested too deeply");
    keys_.emplace_back();
    return count_value();
  }
  bool close() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
  size_t values_ = 0;
};

}  // namespace lockstep::storage
