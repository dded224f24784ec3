#include "training/run_log.h"

#include <lockstep/core/detail/files.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

namespace lockstep::vocoder {
namespace {

/// Empty for a damaged line.
Record parse_record(const std::string& line) {
  const auto json = nlohmann::json::parse(line, nullptr, /*allow_exceptions=*/false);
  Record record;
  if (!json.is_object() || !json.contains("step") || !json["step"].is_number()) return record;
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

RunLog::Lines::Lines(fs::path log, int64_t last_step, Console& console) : path(std::move(log)) {
  std::string kept, dropped;
  int64_t damaged = 0;
  bool is_whole = true;
  std::ifstream old(path);
  for (std::string line; std::getline(old, line);) {
    const Record record = parse_record(line);
    const bool stays = !record.empty() && record.at("step") <= static_cast<double>(last_step);
    (stays ? kept : dropped) += line + '\n';
    is_whole = !old.eof();
    // A kill may cut the last line short.
    if (record.empty() && is_whole) ++damaged;
  }
  if (old.bad()) throw Error("cannot read " + path.string() + ": " + std::strerror(errno));
  if (!dropped.empty()) {
    const fs::path aside = RunPaths::dropped(path);
    std::ofstream more(aside, std::ios::app);
    if (!(more << dropped << std::flush))
      throw Error("cannot write " + aside.string() + ": " + std::strerror(errno));
    detail::naming_file<Error>("write", aside, [&] { detail::sync_path(aside); });
    if (damaged > 0 || last_step < 0) {
      console.warn(c10::str("moved ",
                            last_step < 0 ? "all lines" : count_of(damaged, "damaged line"), " of ",
                            path.string(), " to ", aside.string()));
    }
  }
  if (!dropped.empty() || !is_whole) write_file(path, kept);
  file.reset(std::fopen(path.c_str(), "ae"));
  if (!file) throw Error("cannot write " + path.string() + ": " + std::strerror(errno));
}

void RunLog::Lines::append(const std::string& line) {
  // An editor replaces a file. The system still knows its folder, even if that has been renamed.
  if (struct stat status{}; ::fstat(::fileno(file.get()), &status) == 0 && status.st_nlink == 0) {
    std::error_code error;
    const fs::path last = fs::read_symlink(c10::str("/proc/self/fd/", ::fileno(file.get())), error);
    if (std::FILE* fresh =
            error ? nullptr
                  : std::fopen(fs::path(last).replace_filename(path.filename()).c_str(), "ae"))
      file.reset(fresh);
  }
  if (std::fputs((line + '\n').c_str(), file.get()) < 0 || std::fflush(file.get()) != 0) {
    throw Error("cannot write " + path.string() + ": " + std::strerror(errno));
  }
}

RunLog::RunLog(const RunPaths& paths, std::optional<int64_t> resumed_step, Console& console)
    : metrics_(paths.metrics(), resumed_step.value_or(-1), console),
      validation_(paths.validation(), resumed_step.value_or(-1), console),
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
