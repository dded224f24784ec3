#include <lockstep/kernels/detail/lanes/avx512.h>

#include "fused/cpu_team.h"

namespace lockstep::reference_models::fused {

constinit const Engine kAvx512Engine = Engine::of<CpuTeam<kernels::Avx512>>();

}  // namespace lockstep::reference_models::fused
