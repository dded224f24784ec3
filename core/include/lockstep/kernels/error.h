#pragma once

// Another path to this header, which released programs use.
#include <lockstep/core/error.h>
