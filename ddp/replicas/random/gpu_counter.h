#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>

namespace lockstep::detail {

/// Changes the offset of that GPU's default generator, unless a graph is being recorded. Unlike
/// Generator::set_offset(), it does not make cuDNN set its dropout up again.
void change_gpu_counter(c10::Device device,
                        const std::function<std::uint64_t(std::uint64_t)>& change);

}  // namespace lockstep::detail
