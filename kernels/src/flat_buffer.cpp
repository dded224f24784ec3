#include <ATen/ops/empty.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <sys/mman.h>

#include <map>
#include <memory>

namespace lockstep::kernels {

at::Tensor flat_zeros(std::int64_t size, const at::TensorOptions& options) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20U;
  at::Tensor buffer = at::empty({size}, options);
  void* start = buffer.data_ptr();
  std::size_t bytes = buffer.nbytes();
  // Before the first write, which is when pages are chosen. A refusal only costs the speed.
  if (buffer.is_cpu() && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes - bytes % kHugePage, MADV_HUGEPAGE);
  }
  return buffer.zero_();
}

std::vector<at::Tensor> flat_runs(std::span<const FlatRun> runs, c10::Device device) {
  std::map<c10::ScalarType, std::int64_t> ends;
  for (const auto& [dtype, size] : runs) ends[dtype] += detail::padded(size);
  std::map<c10::ScalarType, at::Tensor> buffers;
  for (auto& [dtype, end] : ends) {
    buffers[dtype] = flat_zeros(std::exchange(end, 0), at::dtype(dtype).device(device));
  }
  std::vector<at::Tensor> tensors;
  for (const auto& [dtype, size] : runs) {
    tensors.push_back(buffers[dtype].narrow(0, ends[dtype], size));
    ends[dtype] += detail::padded(size);
  }
  return tensors;
}

}  // namespace lockstep::kernels
