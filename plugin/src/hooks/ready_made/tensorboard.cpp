// The file is a sequence of TFRecords, each holding one Event message. The few fields used here
// are encoded directly, which spares the library a dependency on protobuf.

#include <bit>
#include <cstring>

#include "hooks/ready_made/log_line.h"

namespace lockstep::hooks {
namespace {

// Field numbers of Event.
constexpr int kWallTimeField = 1;
constexpr int kStepField = 2;
constexpr int kFileVersionField = 3;
constexpr int kSummaryField = 5;
constexpr int kSessionLogField = 7;

template <typename T>
std::string raw_bytes(T value) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string proto_field(int number, int64_t value) {
  return varint(number << 3) + varint(value);
}
std::string proto_field(int number, double value) {
  return varint(number << 3 | 1) + raw_bytes(value);
}
std::string proto_field(int number, float value) {
  return varint(number << 3 | 5) + raw_bytes(value);
}
std::string proto_field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

uint32_t crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82F63B78 : 0);
  }
  return ~crc;
}

std::string with_checksum(const std::string& bytes) {
  return bytes + raw_bytes<uint32_t>(std::rotr(crc32c(bytes), 15) + 0xA282EAD8);
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

void TensorBoard::add(const std::string& line, const std::string& group) {
  LogLine now(line);
  const bool is_training = group == "train";
  const bool opens = !file_.is_open();
  if (opens) {
    std::error_code shown_by_open;
    std::filesystem::create_directories(folder_, shown_by_open);
    // TensorBoard reads the files in the order of their names.
    file_.open(folder_ / ("events.out.tfevents." + std::to_string(wall_seconds())),
               std::ios::binary);
    write_event(0, proto_field(kFileVersionField, std::string("brain.Event:2")));
  }
  if (opens || (is_training && last_ && now.step <= last_->step)) {
    // A session's start drops what came before, from its step on. A run that validates first has
    // resumed from that step, and does not take it again.
    write_event(is_training || now.step == 0 ? now.step : now.step + 1,
                proto_field(kSessionLogField, proto_field(1, int64_t{1})));
  } else if (is_training && last_) {
    now.numbers.emplace_back("steps_per_second", now.steps_per_second(*last_));
  }
  if (is_training) last_.emplace(now);
  std::string summary;
  for (const auto& [name, value] : now.numbers) {
    summary += proto_field(
        1, proto_field(1, c10::str(group, '/', name)) + proto_field(2, static_cast<float>(value)));
  }
  write_event(now.step, proto_field(kSummaryField, summary));
}

void TensorBoard::write_event(int64_t step, const std::string& fields) {
  const auto event =
      proto_field(kWallTimeField, wall_seconds()) + proto_field(kStepField, step) + fields;
  file_ << with_checksum(raw_bytes<uint64_t>(event.size())) << with_checksum(event) << std::flush;
  if (!file_)
    throw Error("cannot write events in " + folder_.string() + ": " + std::strerror(errno));
}

}  // namespace lockstep::hooks
