#pragma once

#include <lockstep/core/state_dict.h>

#include "file.h"

namespace lockstep::storage {

/// Reads a safetensors file to its last byte. Throws Fault.
StateDict read_tensors(File& file);

/// Writes a safetensors file, syncs it and closes it. Throws Fault.
void write_tensors(File& file, const StateDict& state);

}  // namespace lockstep::storage
