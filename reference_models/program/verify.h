#pragma once

#include "checks.h"
#include "text.h"

namespace lockstep::vocoder {

/// Runs a model in fp32 on the weights and inputs in a file of reference values, and checks every
/// value there. Throws UsageError for a file of another kind.
///
/// The file is safetensors. Its metadata `config` is JSON: for FloWaveNet `n_block`, `n_flow`,
/// `n_layer`, `block_per_split`, `width`, `n_mels` and `max_grad_norm`, and for WaveGlow the
/// authors' `waveglow_config`. Its tensors are:
///
///     input/audio, input/mel, weight/NAME    what the model is given
///     grad/NAME                              the loss's gradient; absent where there is none
///     expect/log_p, expect/logdet            FloWaveNet
///     input/noise, expect/synthesis          FloWaveNet, optional
///     expect/z, expect/loss                  WaveGlow
///     expect/losses, expect/grad_norms       optional, over Adam steps on that batch at 1e-3
///
/// Losses must be within 1e-5, whole outputs and the whole gradient within 1e-5 relative L2, and
/// each gradient tensor within 1e-3.
std::vector<Check> verify(const fs::path& file);

}  // namespace lockstep::vocoder
