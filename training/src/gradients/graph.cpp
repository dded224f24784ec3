#include <c10/util/flat_hash_map.h>
#include <lockstep/training/detail/gradients/graph.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

namespace lockstep::detail {
namespace {

namespace autograd = torch::autograd;

thread_local const autograd::Node* left_node = nullptr;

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

autograd::edge_list edges_of(const std::vector<at::Tensor>& roots) {
  autograd::edge_list edges;
  edges.reserve(roots.size());
  for (const at::Tensor& root : roots) edges.push_back(autograd::impl::gradient_edge(root));
  return edges;
}

Nodes nodes_below(const autograd::edge_list& roots) {
  Nodes nodes;
  ska::flat_hash_set<const autograd::Node*> shared;
  const auto reach = [&](const auto& node) {
    // Most nodes have one edge to them, and so cannot come up again.
    if (node && (node.use_count() == 1 || shared.insert(node.get()).second))
      nodes.push_back(node.get());
  };
  for (const autograd::Edge& root : roots) reach(root.function);
  for (std::size_t k = 0; k < nodes.size(); ++k) {
    for (const autograd::Edge& edge : nodes[k]->next_edges()) reach(edge.function);
  }
  return nodes;
}

const autograd::Node* running_node() {
  const autograd::Node* node = autograd::get_current_node().get();
  return node != left_node ? node : nullptr;
}

Scope leave_running_node() {
  return Scope([outer = std::exchange(left_node, autograd::get_current_node().get())] {
    left_node = outer;
  });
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
