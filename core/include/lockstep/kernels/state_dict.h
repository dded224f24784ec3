#pragma once

// Another path to this header, which released programs use.
#include <lockstep/core/state_dict.h>
