#pragma once

// Another path to this header, which released programs use.
#include <lockstep/training/step_result.h>
