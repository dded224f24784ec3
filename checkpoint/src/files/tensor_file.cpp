#include "tensor_file.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <utility>

namespace lockstep::storage {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr auto kDtypes = std::to_array<std::pair<std::string_view, at::ScalarType>>({
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"C64", at::kComplexFloat},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
});

// Sorts the tensors by offset, and checks that they fill the data exactly.
void check_layout(std::vector<TensorEntry>& tensors, uint64_t data_bytes) {
  std::sort(tensors.begin(), tensors.end(), [](const TensorEntry& a, const TensorEntry& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  int64_t position = 0;
  for (const TensorEntry& entry : tensors) {
    if (entry.begin != position) {
      throw Fault("tensor " + in_quotes(entry.name) +
                  (entry.begin < position ? " overlaps another" : " follows a gap"));
    }
    if (const int64_t bytes = bytes_of(entry); entry.end - entry.begin != bytes) {
      throw Fault("tensor " + in_quotes(entry.name) + " needs " + std::to_string(bytes) +
                  " bytes, but its offsets span " + std::to_string(entry.end - entry.begin));
    }
    position = entry.end;
  }
  if (static_cast<uint64_t>(position) != data_bytes) {
    throw Fault(std::string(static_cast<uint64_t>(position) > data_bytes ? "it is truncated"
                                                                         : "it is too long") +
                ": its tensors take " + std::to_string(position) + " bytes, and it has " +
                std::to_string(data_bytes));
  }
}

/// For a file whose first bytes are no header's length.
std::string what_it_is(std::string_view start) {
  if (start.starts_with("PK\3\4") || start.starts_with('\x80')) {
    return "it is an archive or a pickle, as torch.save writes, and not a safetensors file. " +
           std::string(kHowToConvert);
  }
  if (start == "version ") return "it is only a pointer of Git LFS; fetch it with `git lfs pull`";
  return "it is not a safetensors file, or its header is over the limit of 64 MiB";
}

}  // namespace

at::ScalarType dtype_named(const std::string& dtype, const std::string& tensor) {
  for (const auto& [name, type] : kDtypes) {
    if (name == dtype) return type;
  }
  throw Fault("tensor " + in_quotes(tensor) + " has the unknown dtype " + in_quotes(dtype));
}

std::string name_of(at::ScalarType dtype, const std::string& tensor) {
  for (const auto& [name, type] : kDtypes) {
    if (type == dtype) return std::string(name);
  }
  throw Fault("tensor " + in_quotes(tensor) + " has the dtype " + c10::toString(dtype) +
              ", which safetensors lacks; convert it first");
}

int64_t bytes_of(const TensorEntry& entry) {
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype_named(entry.dtype, entry.name)));
  bool empty = false;
  // The strides of an empty tensor must fit too, so its other dimensions are still multiplied.
  for (const int64_t extent : entry.shape) {
    empty |= extent == 0;
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      throw Fault("the shape of tensor " + in_quotes(entry.name) + " overflows 64 bits");
    }
  }
  return empty ? 0 : bytes;
}

Header read_header(InputFile& file) {
  uint64_t length = 0;
  file.read(0, &length, sizeof length);
  if (length > kMaxJsonBytes)
    throw Fault(what_it_is({reinterpret_cast<const char*>(&length), sizeof length}));
  const auto start = static_cast<int64_t>(sizeof length + length);
  if (std::cmp_greater(start, file.size())) throw Fault("it is truncated within its header");
  std::string text(length, '\0');
  file.read(sizeof length, text.data(), text.size());
  Header header = parse_header(text);
  check_layout(header.tensors, file.size() - start);
  for (TensorEntry& entry : header.tensors) {
    entry.begin += start;
    entry.end += start;
  }
  return header;
}

void write_tensors(std::vector<Output> tensors, const std::map<std::string, std::string>& values,
                   const Write& write) {
  // The format allows no padding. With the widest first, readers that map the file get every
  // tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(),
                           [](const Output& one) { return c10::elementSize(one.dtype); });
  Header header{{}, values};
  int64_t position = 0;
  for (const Output& one : tensors) {
    TensorEntry& entry = header.tensors.emplace_back(
        TensorEntry{one.name, name_of(one.dtype, one.name), one.shape, position});
    entry.end = position += bytes_of(entry);
  }
  const std::string text = format_header(header);
  const uint64_t length = text.size();
  write({reinterpret_cast<const char*>(&length), sizeof length});
  write(text);
  for (const Output& one : tensors) one.fill(write);
}

Output whole_output(const detail::Snapshot& snapshot, const detail::Snapshot::Item& item) {
  const auto fill = [&snapshot, &item](const Write& write) {
    if (!at::Tensor(at::detail::empty_strided_meta(item.sizes, item.strides, item.dtype))
             .is_contiguous())
      return write(bytes_in(snapshot.whole(item)));
    for (int64_t first = 0; first < item.count; first += detail::kWindow)
      write(bytes_in(snapshot.read(item, first, std::min(detail::kWindow, item.count - first))));
  };
  return {item.name, item.dtype, {item.sizes.begin(), item.sizes.end()}, fill};
}

}  // namespace lockstep::storage
