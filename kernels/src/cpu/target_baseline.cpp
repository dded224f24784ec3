#include <lockstep/kernels/detail/lanes/baseline.h>

#include "cpu/vector_loops.h"

namespace lockstep::kernels {

constinit const Loops kBaselineLoops = VectorLoops<Baseline>::named("default");

}  // namespace lockstep::kernels
