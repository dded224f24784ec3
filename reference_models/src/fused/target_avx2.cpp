#include <lockstep/kernels/detail/lanes/avx2.h>

#include "fused/cpu_team.h"

namespace lockstep::reference_models::fused {

constinit const Engine kAvx2Engine = Engine::of<CpuTeam<kernels::Avx2>>();

}  // namespace lockstep::reference_models::fused
