#include "random/gpu_counter.h"

namespace lockstep::detail {

void change_gpu_counter(c10::Device /*device*/,
                        const std::function<std::uint64_t(std::uint64_t)>& /*change*/) {}

}  // namespace lockstep::detail
