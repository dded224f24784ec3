#include <ATen/ops/empty_strided.h>
#include <lockstep/checkpoint/detail/source.h>
#include <lockstep/core/detail/tensors.h>

namespace lockstep::detail {

at::Tensor Source::read(const at::Tensor& stored, std::int64_t first, std::int64_t count,
                        bool /*wanted*/) {
  return flat(stored).narrow(0, first, count);
}

at::Tensor Source::whole(const at::Tensor& stored, bool wanted) {
  if (!stored.is_meta()) return stored;
  at::Tensor all;
  if (wanted) all = at::empty_strided(stored.sizes(), stored.strides(), stored.scalar_type());
  for (std::int64_t first = 0; first < stored.numel(); first += kWindow) {
    const at::Tensor run = read(stored, first, std::min(kWindow, stored.numel() - first), wanted);
    if (!wanted) continue;
    std::memcpy(static_cast<char*>(all.data_ptr()) + first * all.element_size(),
                run.const_data_ptr(), run.nbytes());
  }
  return all;
}

void Source::fetch(StateDict& state, const std::function<bool(const std::string&)>& chosen) {
  for (auto& [name, tensor] : state.tensors) {
    if (chosen(name)) tensor = whole(tensor);
  }
}

}  // namespace lockstep::detail
