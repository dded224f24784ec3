#pragma once

#include <lockstep/core/scope.h>
#include <torch/csrc/autograd/function.h>

namespace lockstep::detail {

using Nodes = std::vector<torch::autograd::Node*>;

/// Each node that a backward from these roots would reach. They live as long as the roots.
Nodes nodes_below(const torch::autograd::edge_list& roots);
torch::autograd::edge_list edges_of(const std::vector<at::Tensor>& roots);

/// The node whose backward this thread is running, or null. Until the second call's scope ends,
/// the present one does not count, so that a forward can be repeated inside it.
const torch::autograd::Node* running_node();
Scope leave_running_node();

/// The tensor whose `.grad` this node writes, or null.
const at::Tensor* leaf_of(const torch::autograd::Node& node);

/// Whether any but a leaf's has a hook, or retains its gradient.
bool has_inner_hooks(const Nodes& nodes);

/// Until the scope ends, a node that gets only zeros gives no NaN. That is for the loss of no
/// sample, which is often 0/0. Other ranks' gradients may join it further down.
Scope keep_zeros(const Nodes& nodes);

}  // namespace lockstep::detail
