#include "training/run_log.h"

#include <lockstep/core/error.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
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

Scalars tagged(const std::string& group, const Record& record) {
  Scalars scalars;
  for (const auto& [name, value] : record) {
    if (name != "step") scalars.emplace_back(group + name, value);
  }
  return scalars;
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
      console_(console) {
  with_events([&] { events_.emplace(paths.tensorboard(), resumed_step.value_or(-1) + 1); });
}

void RunLog::with_events(const std::function<void()>& write) {
  try {
    write();
  } catch (const std::runtime_error& error) {
    events_.reset();
    console_.warn(std::string("the run goes on without TensorBoard events: ") + error.what());
  }
}

Record RunLog::add_step(const std::string& json) {
  metrics_.append(json);
  Record record = parse_record(json);
  with_events([&] {
    if (events_) events_->add(std::llround(record.at("step")), tagged("train/", record));
  });
  return record;
}

void RunLog::add_validation(int64_t step, const Record& values) {
  nlohmann::ordered_json json{{"step", step}};
  for (const auto& [name, value] : values) json[name] = value;
  validation_.append(json.dump());
  with_events([&] {
    if (events_) events_->add(step, tagged("validation/", values));
  });
}

void RunLog::sync() {
  for (const Lines* lines : {&metrics_, &validation_}) {
    if (::fsync(::fileno(lines->file.get())) != 0 && errno != EINVAL) {
      throw Error("cannot write " + lines->path.string() + ": " + std::strerror(errno));
    }
  }
}

}  // namespace lockstep::vocoder
