#include "saving/staging.h"

#include <c10/core/InferenceMode.h>
#include <lockstep/core/detail/pinned.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <lockstep/kernels/detail/stream_bytes.h>

#include <algorithm>

namespace lockstep::detail {
namespace {

/// Each copy starts on a cache line.
std::int64_t room_for(const at::Tensor& tensor) {
  constexpr std::int64_t kLine = 64;
  return tensor.defined() ? (static_cast<std::int64_t>(tensor.nbytes()) + kLine - 1) / kLine * kLine
                          : 0;
}

}  // namespace

std::int64_t Staging::growth_for(const std::vector<at::Tensor>& memory) const {
  std::int64_t bytes = 0;
  for (const at::Tensor& tensor : memory) bytes += room_for(tensor);
  for (const at::Tensor& block : blocks_) bytes -= block.numel();
  return std::max<std::int64_t>(bytes, 0);
}

void Staging::copy(const std::vector<at::Tensor>& memory) {
  // LibTorch rounds pinned memory up to a power of two, so one large block could take double.
  constexpr std::int64_t kBlockBytes = std::int64_t{64} << 20;
  const c10::InferenceMode writable_later(false);
  places_.assign(memory.size(), {});
  std::vector<std::int64_t> sizes{0};
  for (std::size_t k = 0; k < memory.size(); ++k) {
    if (!memory[k].defined()) continue;
    if (sizes.back() > 0 && sizes.back() + room_for(memory[k]) > kBlockBytes) sizes.push_back(0);
    places_[k] = {memory[k].scalar_type(), sizes.size() - 1, sizes.back(),
                  static_cast<std::int64_t>(memory[k].nbytes())};
    sizes.back() += room_for(memory[k]);
  }
  blocks_.resize(sizes.size());
  for (std::size_t b = 0; b < sizes.size(); ++b) {
    if (blocks_[b].defined() && blocks_[b].numel() >= sizes[b]) continue;
    blocks_[b].reset();
    blocks_[b] = device_.is_cuda() ? pinned_for(device_, {sizes[b]}, c10::kByte)
                                   : kernels::flat_zeros(sizes[b], c10::kByte);
  }
  for (std::size_t k = 0; k < memory.size(); ++k) {
    const Place& place = places_[k];
    if (place.bytes == 0) continue;
    if (memory[k].is_cpu()) {
      kernels::stream_bytes(static_cast<char*>(blocks_[place.block].data_ptr()) + place.offset,
                            memory[k].const_data_ptr(), place.bytes);
    } else {
      view_of(place).copy_(flat(memory[k]), /*non_blocking=*/true);
    }
  }
}

at::Tensor Staging::view_of(const Place& place) const {
  return blocks_[place.block].narrow(0, place.offset, place.bytes).view(place.dtype);
}

std::vector<at::Tensor> Staging::copies() const {
  std::vector<at::Tensor> all;
  all.reserve(places_.size());
  for (const Place& place : places_)
    all.push_back(place.dtype == c10::ScalarType::Undefined ? at::Tensor() : view_of(place));
  return all;
}

}  // namespace lockstep::detail
