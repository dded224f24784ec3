#include <c10/util/flat_hash_map.h>
#include <lockstep/training/detail/gradients/graph.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

struct KeepZeros final : autograd::FunctionPostHook {
  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& inputs) override {
    autograd::variable_list kept = outputs;
    for (at::Tensor& output : kept) {
      if (!output.defined()) continue;
      const at::Tensor dense = output.to_dense();
      at::Tensor spoilt = dense.isnan();
      for (const at::Tensor& input : inputs) {
        if (input.defined()) spoilt = spoilt & ~input.to_dense().any().to(dense.device());
      }
      output = dense.masked_fill(spoilt, 0);
    }
    return kept;
  }
};

}  // namespace

Nodes nodes_below(const std::vector<at::Tensor>& roots) {
  Nodes nodes;
  ska::flat_hash_set<const autograd::Node*> shared;
  const auto reach = [&](const auto& node) {
    // Most nodes have one edge to them, and so cannot come up again.
    if (node && (node.use_count() == 1 || shared.insert(node.get()).second))
      nodes.push_back(node.get());
  };
  for (const at::Tensor& root : roots) reach(root.grad_fn());
  for (std::size_t k = 0; k < nodes.size(); ++k) {
    for (const autograd::Edge& edge : nodes[k]->next_edges()) reach(edge.function);
  }
  return nodes;
}

const at::Tensor* leaf_of(const autograd::Node& node) {
  const auto* leaf =
      node.num_outputs() == 0 ? dynamic_cast<const autograd::AccumulateGrad*>(&node) : nullptr;
  return leaf != nullptr ? &leaf->variable : nullptr;
}

bool has_inner_hooks(const Nodes& nodes) {
  return std::ranges::any_of(nodes, [](autograd::Node* node) {
    return leaf_of(*node) == nullptr &&
           !(node->tensor_pre_hooks().empty() && node->retains_grad_hooks().empty() &&
             node->pre_hooks().empty() && node->post_hooks().empty());
  });
}

Scope keep_zeros(const Nodes& nodes) {
  std::vector<std::uintptr_t> keys;
  keys.reserve(nodes.size());
  for (autograd::Node* node : nodes)
    keys.push_back(node->add_post_hook(std::make_unique<KeepZeros>()));
  return Scope([nodes, added = std::move(keys)] {
    for (std::size_t k = 0; k < nodes.size(); ++k) nodes[k]->del_post_hook(added[k]);
  });
}

}  // namespace lockstep::detail
