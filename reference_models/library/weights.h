#pragma once

#include <lockstep/reference_models/vocoder.h>

#include <map>

namespace lockstep::vocoder {

using Tensors = std::map<std::string, at::Tensor>;

/// Undoes what PyTorch's wrappers do to names: the `module.`, `module.1.` and `_orig_mod.`
/// prefixes, and the names of its newer weight normalisation. Brings WaveGlow's earlier layouts
/// into its last.
Tensors with_plain_names(const Tensors& weights);

/// The shape of the model that has these weights. Throws UsageError if they are neither model's.
reference_models::ModelConfig infer_model(const Tensors& weights);

/// Copies trained weights into `model`. A plain `weight` stands for `weight_g` and `weight_v`.
/// Throws UsageError, naming the tensor, if one is missing, extra, misshapen or not finite.
void assign_weights(reference_models::Vocoder& model, Tensors weights);

}  // namespace lockstep::vocoder
