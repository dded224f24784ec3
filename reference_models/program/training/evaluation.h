#pragma once

#include "training/replica.h"
#include "training/run_folder.h"

namespace lockstep::vocoder {

/// Collective. The mean loss over all held-out audio, with each clip counted once whatever the
/// number of ranks. NaN if there is none.
double validation_loss(Replica& replica, const Corpus& corpus, const Settings& settings);

/// Writes the showcase clip and its resynthesis at this step, and returns their mel distance.
/// Throws Error if there is no sample to be had.
double write_sample(Replica& replica, const Corpus& corpus, const Settings& settings,
                    const RunPaths& paths);

}  // namespace lockstep::vocoder
