#include <lockstep/core/detail/text.h>

#include "backend/backends.h"

namespace lockstep::detail {

constexpr const char* kNoCuda =
    "a GPU was asked for, but Lockstep was built without CUDA; build it on a CUDA LibTorch, or use "
    "the CPU";

std::shared_ptr<Transport> connect_nccl(const WorldOptions& /*options*/,
                                        const std::string& /*own_address*/,
                                        const std::shared_ptr<Board>& /*board*/) {
  throw UsageError(kNoCuda);
}

c10::Device choose_device(const WorldOptions& options) {
  require(!options.device || options.device->is_cpu(), kNoCuda);
  return c10::kCPU;
}

std::string gpu_kind(c10::Device /*device*/) {
  return {};
}

}  // namespace lockstep::detail
