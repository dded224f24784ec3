#include <lockstep/core/detail/any_layout.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/model/buffer_copies.h>

namespace lockstep::detail {

void copy_buffers_into(std::vector<NamedTensor>& copies, const std::vector<NamedTensor>& buffers,
                       c10::Device device) {
  const auto is_bytes = [&](const at::Tensor& tensor) {
    return tensor.layout() == c10::kStrided && tensor.device() == device &&
           tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  };
  copies.resize(buffers.size());
  std::vector<kernels::Copy> runs;
  for (std::size_t k = 0; k < copies.size(); ++k) {
    const auto& [name, value] = std::tie(buffers[k].name, buffers[k].tensor);
    const at::Tensor& copy = copies[k].tensor;
    if (copies[k].name == name && copy.sizes() == value.sizes() && copy.dtype() == value.dtype() &&
        is_bytes(value) && is_bytes(copy)) {
      runs.push_back(
          {value.const_data_ptr(), copy.data_ptr(), static_cast<std::int64_t>(value.nbytes())});
    } else {
      copies[k] = {.name = name, .tensor = value.detach().clone(), .aliases = buffers[k].aliases};
    }
  }
  kernels::copy(runs, device);
}

void put_buffers_back(const std::vector<NamedTensor>& copies,
                      const std::vector<NamedTensor>& buffers, c10::Device device) {
  std::vector<NamedTensor> filled = buffers;
  copy_buffers_into(filled, copies, device);
  for (std::size_t k = 0; k < filled.size(); ++k) {
    if (k < buffers.size() && filled[k].tensor.is_same(buffers[k].tensor)) continue;
    const auto buffer = std::ranges::find(buffers, filled[k].name, &NamedTensor::name);
    if (buffer != buffers.end()) assign(buffer->tensor, filled[k].tensor);
  }
}

}  // namespace lockstep::detail
