#include <lockstep/plugin/safetensors.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <torch/types.h>

#include <random>

#include "scratch.h"

namespace lockstep::storage_test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Safetensors = InScratch;

StateDict assorted_state() {
  StateDict state{.values = {{"note", "caf\u00e9 \"x\"\n"}, {"", ""}}};
  const at::Tensor numbers = at::arange(15, at::kFloat).reshape({3, 5});
  for (const auto type : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16, at::kFloat8_e4m3fn,
                          at::kFloat8_e5m2, at::kComplexFloat, at::kLong, at::kInt, at::kShort,
                          at::kChar, at::kUInt64, at::kUInt32, at::kUInt16, at::kByte, at::kBool}) {
    state.tensors[c10::toString(type)] = numbers.to(type);
  }
  state.tensors["scalar"] = at::scalar_tensor(2.5);
  state.tensors["empty"] = at::zeros({2, 0, 3});
  state.tensors["transposed"] = numbers.t();
  state.tensors["slice"] = numbers[1].slice(0, 1, 5, 2);
  state.tensors["expanded"] = numbers[2].expand({2, 5});
  state.tensors["conjugate"] = at::complex(numbers, numbers).conj();
  state.tensors["parameter"] = numbers.clone().requires_grad_();
  return state;
}

void expect_contains(const StateDict& actual, const StateDict& expected) {
  EXPECT_EQ(actual.values, expected.values);
  for (const auto& [name, tensor] : expected.tensors) {
    const at::Tensor& other = actual.tensors.at(name);
    EXPECT_EQ(other.scalar_type(), tensor.scalar_type()) << name;
    EXPECT_TRUE(other.to(at::kComplexDouble).equal(tensor.to(at::kComplexDouble))) << name;
  }
}

std::string framed(const std::string& header, size_t data_bytes, char fill = '\0') {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + header +
         std::string(data_bytes, fill);
}

std::string entry(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return R"({"dtype":")" + dtype + R"(","shape":[)" + shape + R"(],"data_offsets":[)" + offsets +
         "]}";
}

TEST_F(Safetensors, KeepsEveryDtypeShapeAndStride) {
  const StateDict state = assorted_state();
  write_safetensors(folder / "a", state);
  const StateDict back = read_safetensors(folder / "a");
  EXPECT_EQ(back.tensors.size(), state.tensors.size());
  expect_contains(back, state);

  write_safetensors(folder / "a", {});
  EXPECT_TRUE(read_safetensors(folder / "a").tensors.empty());
  EXPECT_THAT(names(), ElementsAre("a"));
}

TEST_F(Safetensors, AgreesWithTheReferenceLibraryBothWays) {
  if (!std::getenv("LOCKSTEP_PYTHON")) GTEST_SKIP() << "LOCKSTEP_PYTHON is not set";
  const StateDict state = assorted_state();
  write_safetensors(folder / "ours", state);
  const std::string command = "cd '" + folder.string() + "' && \"$LOCKSTEP_PYTHON\" '" +
                              STORAGE_TEST_DIR "/safetensors_peer.py' ours theirs";
  ASSERT_EQ(std::system(command.c_str()), 0);
  const StateDict back = read_safetensors(folder / "theirs");
  expect_contains(back, state);
  EXPECT_EQ(back.tensors.at("sum").item<double>(), 105.0);
}

TEST_F(Safetensors, NamesTheFileAndTheFault) {
  const std::string good = entry("F32", "1", "0,4");
  std::string many_dimensions = "1";
  for (int i = 0; i < 64; ++i) many_dimensions += ",1";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "truncated"},
      {"RIFF....WAVEfmt ", "not a safetensors file"},
      {framed("{}      ", 0).substr(0, 12), "truncated within its header"},
      {framed("[]", 0), "JSON object"},
      {framed("{\"a\":", 0), "malformed at byte"},
      {framed(std::string("{}\0x", 4), 0), "zero byte"},
      {framed("{\"a\":" + std::string(1'000'000, '['), 0), "nested too deeply"},
      {framed("{\"a\":" + good + ",\"a\":" + good + "}", 4), "'a' twice"},
      {framed("{\"a\":" + good + ",\"b\":" + good + "}", 4), "overlaps"},
      {framed("{\"a\":" + good + "}", 3), "truncated"},
      {framed("{\"a\":" + good + "}", 5), "too long"},
      {framed("{\"a\":1}", 0), "has no 'data_offsets'"},
      {framed(R"({"__metadata__":{"a":1}})", 0), "not a string"},
      {framed("{\"a\":" + entry("F32", "1", "4,8") + "}", 8), "gap"},
      {framed("{\"a\":" + entry("F32", "2", "0,4") + "}", 4), "needs 8 bytes"},
      {framed("{\"a\":" + entry("F32", "1", "0") + "}", 4), "two offsets"},
      {framed("{\"a\":" + entry("F31", "1", "0,4") + "}", 4), "unknown dtype 'F31'"},
      {framed("{\"a\":" + entry("F32", "-1", "0,4") + "}", 4), "whole number"},
      {framed("{\"a\":" + entry("F32", "1.0", "0,4") + "}", 4), "whole number"},
      {framed("{\"a\":" + entry("F32", many_dimensions, "0,4") + "}", 4), "limit of 64"},
      {framed("{\"a\":" + entry("U8", "0,4294967296,4294967296", "0,0") + "}", 0), "overflows"},
      {framed("{\"a\":" + entry("U8", "1099511627776", "0,1099511627776") + "}", 0), "truncated"},
      {framed("{\"a\":" + entry("BOOL", "1", "0,1") + "}", 1, 2), "neither 0 nor 1"},
  };
  const fs::path path = folder / "bad";
  for (const auto& [bytes, cause] : cases) {
    put_bytes(path, bytes);
    EXPECT_THAT(refusal([&] { read_safetensors(path); }),
                AllOf(HasSubstr(path.string()), HasSubstr(cause)));
  }
  ASSERT_EQ(::mkfifo((folder / "pipe").c_str(), 0600), 0);
  EXPECT_THAT(refusal([&] { read_safetensors(folder / "pipe"); }), HasSubstr("not a regular"));
  EXPECT_THAT(refusal([&] { write_safetensors(folder / "pipe", {}); }), HasSubstr("not a regular"));
  EXPECT_THAT(refusal([&] { read_safetensors(folder / "none"); }), HasSubstr("No such file"));
}

TEST_F(Safetensors, AFileLargerThanMemoryIsNamed) {
  const fs::path path = folder / "huge";
  const auto expect_refused = [&](uint64_t bytes) {
    const std::string size = std::to_string(bytes);
    put_bytes(path, framed("{\"a\":" + entry("U8", size, "0," + size) + "}", 0));
    fs::resize_file(path, fs::file_size(path) + bytes);
    EXPECT_THAT(refusal([&] { read_safetensors(path); }),
                AllOf(HasSubstr(path.string()), HasSubstr("more memory than")));
  };
  struct sysinfo machine {};
  ASSERT_EQ(::sysinfo(&machine), 0);
  expect_refused(2 * (machine.totalram + machine.totalswap) * machine.mem_unit);

#ifndef __SANITIZE_ADDRESS__  // which ends the process when an allocation fails
  rlimit before{};
  ASSERT_EQ(::getrlimit(RLIMIT_DATA, &before), 0);
  const rlimit tight{1 << 30, before.rlim_max};
  ASSERT_EQ(::setrlimit(RLIMIT_DATA, &tight), 0);
  expect_refused(tight.rlim_cur);
  ::setrlimit(RLIMIT_DATA, &before);
#endif
}

TEST_F(Safetensors, MutatedFilesAreRefusedOrStayWithinTheirBytes) {
  const fs::path path = folder / "mutant";
  write_safetensors(path, assorted_state());
  const std::string original = bytes_in(path);
  const std::string alphabet = "0123456789-e.,:[]{}\"\\ ";
  std::mt19937 random(7);
  int refused = 0;
  constexpr int kMutants = 3000;
  for (int trial = 0; trial < kMutants; ++trial) {
    std::string bytes = original;
    for (auto edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
      const size_t at = random() % bytes.size();
      const auto kind = random() % 16;
      if (kind == 0) bytes.resize(at);
      if (kind == 1) bytes.erase(at, 1 + random() % 8);
      if (kind == 2) bytes.insert(at, std::to_string(random()));
      if (kind > 2) {
        bytes[at] = kind < 8 ? static_cast<char>(random()) : alphabet[random() % alphabet.size()];
      }
    }
    put_bytes(path, bytes);
    try {
      size_t total = 0;
      for (const auto& [name, tensor] : read_safetensors(path).tensors) total += tensor.nbytes();
      ASSERT_LT(total, bytes.size()) << "trial " << trial;
    } catch (const CheckpointError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, kMutants / 2);
  EXPECT_LT(refused, kMutants);
}

TEST_F(Safetensors, AFailedWriteLeavesTheOldFile) {
  const fs::path path = folder / "a";
  write_safetensors(path, assorted_state());
  const std::string before = bytes_in(path);
  const std::vector<std::pair<StateDict, std::string>> cases = {
      {{.tensors = {{"x", at::Tensor()}}}, "'x' has no data"},
      {{.tensors = {{"x", at::eye(2).to_sparse()}}}, "not dense"},
      {{.tensors = {{"x", at::zeros({1}, at::kComplexDouble)}}}, "ComplexDouble"},
      {{.tensors = {{"__metadata__", at::eye(2)}}}, "reserves"},
      {{.values = {{"x", "\xff"}}}, "'x' is not UTF-8"},
      {{.tensors = {{"x", at::zeros({10000})}}}, "make room"},
  };
  for (const auto& one : cases) {
    EXPECT_THAT(refusal([&] {
                  const FullDisk full(1000);
                  write_safetensors(path, one.first);
                }),
                HasSubstr(one.second));
  }
  EXPECT_EQ(bytes_in(path), before);
  EXPECT_THAT(names(), ElementsAre("a"));
}

}  // namespace
}  // namespace lockstep::storage_test
