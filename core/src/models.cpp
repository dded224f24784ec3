#include <lockstep/core/models.h>

#include <set>

namespace lockstep {

std::vector<at::Tensor> unique_parameters(const torch::nn::Module& model) {
  std::vector<at::Tensor> parameters;
  std::set<const void*> seen;
  for (const auto& tensor : model.parameters()) {
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) parameters.push_back(tensor);
  }
  return parameters;
}

}  // namespace lockstep
