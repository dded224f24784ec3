#include <lockstep/kernels/detail/lanes/baseline.h>

#include "fused/cpu_team.h"

namespace lockstep::reference_models::fused {

constinit const Engine kBaselineEngine = Engine::of<CpuTeam<kernels::Baseline>>();

}  // namespace lockstep::reference_models::fused
