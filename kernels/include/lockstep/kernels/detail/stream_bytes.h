#pragma once

#include <cstddef>

namespace lockstep::kernels {

/// memcpy() to host memory that will not be read soon. It writes past the caches, as the C library
/// does only for a single huge copy.
void stream_bytes(void* to, const void* from, std::size_t bytes);

}  // namespace lockstep::kernels
