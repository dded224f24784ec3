#include <c10/core/InferenceMode.h>
#include <lockstep/core/detail/tensors.h>
#include <lockstep/training/detail/model/deferred.h>

namespace lockstep::detail {
namespace {

using Make = std::function<at::Tensor()>;

void delete_maker(void* make) {
  delete static_cast<Make*>(make);
}

}  // namespace

at::Tensor deferred(const at::Tensor& like, const at::Tensor& beside, Make make) {
  const c10::InferenceMode ordinary(false);
  c10::Storage storage({}, like.numel() * sizeof(float),
                       {nullptr, new Make(std::move(make)), &delete_maker, beside.device()});
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), beside.key_set().add(kMasterKey), caffe2::TypeMeta::Make<float>());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  return tensor;
}

void make_if_deferred(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  if (!tensor.key_set().has(kMasterKey) || !storage) return;
  if (const auto* make = storage.data_ptr().cast_context<Make>(&delete_maker))
    storage.set_data_ptr_noswap((*make)().storage().set_data_ptr({}));
}

}  // namespace lockstep::detail
