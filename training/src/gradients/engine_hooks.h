#pragma once

// Note [Engine hooks]
//
// LibTorch asks its default autograd engine for the hooks of each tensor that a graph saves, and
// starts each backward through it. Only Python's engine makes use of that. The first of these calls
// puts one in front of the present engine, which passes everything on to it.

#include <lockstep/core/scope.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

namespace lockstep::detail {

using MakeSavedHooks = std::function<std::unique_ptr<torch::autograd::SavedVariableHooks>()>;
/// Until the scope ends, each tensor that this thread saves for a backward gets such hooks.
Scope hook_saved_tensors(MakeSavedHooks make);

/// If it `accumulates`, the backward writes to its leaves' `.grad`.
using SeeBackward = std::function<void(const torch::autograd::edge_list& roots, bool accumulates)>;
/// Until the scope ends, it is called before each backward of this thread, and those inside them.
Scope before_each_backward(SeeBackward see);

}  // namespace lockstep::detail
