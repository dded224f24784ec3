#include "output/tensorboard.h"

#include <lockstep/core/error.h>

#include <bit>
#include <chrono>
#include <cstring>

// The file is a sequence of TFRecords, each holding one Event message. The few fields used here
// are encoded directly, which spares the program a dependency on protobuf.

namespace lockstep::vocoder {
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

std::string with_checksum(const std::string& bytes) {
  return bytes + raw_bytes<uint32_t>(std::rotr(crc32c(bytes), 15) + 0xA282EAD8);
}

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

uint32_t crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82F63B78 : 0);
  }
  return ~crc;
}

// TensorBoard reads the files in the order of their names.
EventWriter::EventWriter(const fs::path& folder, int64_t first_step)
    : path_(folder / ("events.out.tfevents." + fixed(wall_seconds(), 6))) {
  fs::create_directories(folder);
  file_.open(path_, std::ios::binary);
  write_event(0, proto_field(kFileVersionField, std::string("brain.Event:2")));
  const std::string session_start = proto_field(1, int64_t{1});
  write_event(first_step, proto_field(kSessionLogField, session_start));
}

void EventWriter::add(int64_t step, const Scalars& scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) {
    summary += proto_field(1, proto_field(1, tag) + proto_field(2, static_cast<float>(value)));
  }
  write_event(step, proto_field(kSummaryField, summary));
}

void EventWriter::write_event(int64_t step, const std::string& fields) {
  const auto event =
      proto_field(kWallTimeField, wall_seconds()) + proto_field(kStepField, step) + fields;
  file_ << with_checksum(raw_bytes<uint64_t>(event.size())) << with_checksum(event) << std::flush;
  if (!file_) throw Error("cannot write " + path_.string() + ": " + std::strerror(errno));
}

}  // namespace lockstep::vocoder
