#pragma once

// The commands that turn files into other files. They throw UsageError for bad input.

#include "arguments.h"
#include "output/console.h"

namespace lockstep::vocoder {

void synthesize_command(Arguments& arguments, Console& console);
void mel_command(Arguments& arguments, Console& console);
void export_command(Arguments& arguments, Console& console);

}  // namespace lockstep::vocoder
