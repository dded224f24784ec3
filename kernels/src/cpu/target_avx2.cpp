#include <lockstep/kernels/detail/lanes/avx2.h>

#include "cpu/vector_loops.h"

namespace lockstep::kernels {

constinit const Loops kAvx2Loops = VectorLoops<Avx2>::named("avx2");

}  // namespace lockstep::kernels
