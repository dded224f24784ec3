#pragma once

#include <lockstep/reference_models/vocoder.h>

#include <map>

#include "text.h"

namespace lockstep::vocoder {

using Tensors = std::map<std::string, at::Tensor>;

/// Undoes what PyTorch's wrappers do to names: the `module.` and `_orig_mod.` prefixes, and the
/// names of its newer weight normalisation.
Tensors with_plain_names(const Tensors& weights);

/// The shape of the model that has these weights. Throws UsageError if they are neither model's.
reference_models::ModelConfig infer_model(const Tensors& weights);

/// Copies trained weights into `model`. A plain `weight` stands for `weight_g` and `weight_v`.
/// Throws UsageError, naming the tensor, if one is missing, extra, misshapen or not finite.
void assign_weights(reference_models::Vocoder& model, Tensors weights);

}  // namespace lockstep::vocoder
