#include <lockstep/kernels/detail/lanes/avx512.h>

#include "cpu/vector_loops.h"

namespace lockstep::kernels {

constinit const Loops kAvx512Loops = VectorLoops<Avx512>::named("avx512");

}  // namespace lockstep::kernels
