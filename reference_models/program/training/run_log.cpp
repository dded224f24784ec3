#include "training/run_log.h"

#include <lockstep/core/error.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

namespace lockstep::vocoder {
namespace {

/// Empty for a line that a kill cut short.
Record parse_record(const std::string& line) {
  const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  Record record;
  if (!json.is_object() || !json.contains("step")) return record;
  for (const auto& [name, value] : json.items()) {
    record[name] = value.is_number()    ? value.get<double>()
                   : value.is_boolean() ? value.get<bool>()
                                        : NAN;
  }
  return record;
}

}  // namespace

History read_history(const fs::path& log) {
  History history;
  std::ifstream file(log);
  for (std::string line; std::getline(file, line);) {
    const Record record = parse_record(line);
    for (const auto& [name, value] : record) history[name].push_back({record.at("step"), value});
  }
  return history;
}

RunLog::Lines::Lines(fs::path log, int64_t last_step) : path(std::move(log)) {
  uintmax_t kept = 0;
  std::ifstream old(path);
  for (std::string line; std::getline(old, line) && !old.eof(); kept += line.size() + 1) {
    const Record record = parse_record(line);
    if (record.empty() || record.at("step") > static_cast<double>(last_step)) break;
  }
  file.reset(std::fopen(path.c_str(), "ae"));
  if (!file) throw Error("cannot write " + path.string() + ": " + std::strerror(errno));
  fs::resize_file(path, kept);
}

void RunLog::Lines::append(const std::string& line) const {
  if (std::fputs((line + '\n').c_str(), file.get()) < 0 || std::fflush(file.get()) != 0) {
    throw Error("cannot write " + path.string() + ": " + std::strerror(errno));
  }
}

RunLog::RunLog(const RunPaths& paths, std::optional<int64_t> resumed_step, Console& console)
    : metrics_(paths.metrics(), resumed_step.value_or(-1)),
      validation_(paths.validation(), resumed_step.value_or(-1)),
      console_(console),
      events_(paths.tensorboard()) {}

void RunLog::add_event(const std::string& json, const std::string& group) {
  try {
    if (events_) events_->add(json, group);
  } catch (const Error& error) {
    events_.reset();
    console_.warn(std::string("the run goes on without TensorBoard events: ") + error.what());
  }
}

void RunLog::add_step(const std::string& json) {
  metrics_.append(json);
  add_event(json, "train");
}

void RunLog::add_validation(int64_t step, const Record& values) {
  nlohmann::ordered_json json{{"step", step}};
  for (const auto& [name, value] : values) json[name] = value;
  validation_.append(json.dump());
  add_event(json.dump(), "validation");
}

void RunLog::sync() {
  for (const Lines* lines : {&metrics_, &validation_}) {
    if (::fsync(::fileno(lines->file.get())) != 0 && errno != EINVAL) {
      throw Error("cannot write " + lines->path.string() + ": " + std::strerror(errno));
    }
  }
}

}  // namespace lockstep::vocoder
