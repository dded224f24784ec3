#include <ATen/ops/empty.h>
#include <lockstep/kernels/detail/flat_buffer.h>
#include <sys/mman.h>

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

}  // namespace lockstep::kernels
