#include <lockstep/core/detail/tensors.h>
#include <lockstep/kernels/detail/passes.h>
#include <lockstep/training/detail/model/master.h>

#include <algorithm>
#include <limits>

namespace lockstep::detail {
namespace {

/// What the storage of a shown view owns.
struct Context {
  std::shared_ptr<Master> master;
  at::Tensor memory;
};

void delete_context(void* context) {
  delete static_cast<Context*>(context);
}

void* element(const at::Tensor& run, std::int64_t index) {
  return static_cast<char*>(run.data_ptr()) + index * run.element_size();
}

void recode(void* half, void* remainder, void* values, std::int64_t size, bool packs,
            c10::Device device) {
  kernels::recode({.weight = half,
                   .master = remainder,
                   .size = size,
                   .weight_type = kernels::Type::bf16,
                   .remainder = true},
                  {.packs = packs, .master = static_cast<float*>(values)}, device);
}

/// The first of a run's elements for which a master has a `rest`, and their number.
std::pair<std::int64_t, std::int64_t> overlap(const Master& master, std::int64_t first,
                                              std::int64_t count) {
  const std::int64_t begin = std::max(first, master.begin);
  const std::int64_t end = master.rest.defined() ? master.begin + master.rest.numel() : 0;
  return {begin, std::max<std::int64_t>(std::min(first + count, end) - begin, 0)};
}

}  // namespace

Master* Master::of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (!impl.key_set().has(kMasterKey) || !impl.unsafe_storage()) return nullptr;
  const auto* context = impl.unsafe_storage().data_ptr().cast_context<Context>(&delete_context);
  // A view of another type shows bits, not values.
  return context != nullptr && context->memory.dtype() == impl.dtype() ? context->master.get()
                                                                       : nullptr;
}

at::Tensor Master::show(const at::Tensor& memory, const at::Tensor& like) {
  const c10::InferenceMode ordinary(false);
  c10::Storage storage({}, memory.nbytes(),
                       {memory.data_ptr(), new Context{shared_from_this(), memory}, &delete_context,
                        memory.device()});
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), memory.key_set().add(kMasterKey), memory.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides());
  return view;
}

at::Tensor Master::read(std::int64_t first, std::int64_t count, bool own_part) const {
  const c10::impl::ExcludeDispatchKeyGuard plain(kMasterKey);
  if (packed && !rest.defined()) return packed->unpack(half.narrow(0, first, count), first);
  at::Tensor values = half.new_empty({count}, c10::kFloat);
  const auto [from, known] = overlap(*this, first, own_part || !sharded ? count : 0);
  if (known < count) values.copy_(half.narrow(0, first, count));
  if (known == 0) return values;
  void* own = element(rest, from - begin);
  if (is_remainder()) {
    recode(element(half, from), own, element(values, from - first), known, false, half.device());
  } else {
    const kernels::Flow flow{.from = shared ? nullptr : element(half, from),
                             .onto = own,
                             .to = element(values, from - first),
                             .size = known,
                             .from_type = kernels::type_of(half.scalar_type())};
    kernels::blend({&flow, 1}, {.mix = kernels::Mix::reconcile}, half.device());
  }
  return values;
}

void Master::write(std::int64_t first, const at::Tensor& values) {
  if (values.numel() == 0) return;
  const c10::impl::ExcludeDispatchKeyGuard plain(kMasterKey);
  if (!rest.defined() && (packed || !values.equal(values.to(half.scalar_type()).to(c10::kFloat)))) {
    const c10::InferenceMode ordinary(false);
    // A weight that the host writes to, as to a teacher's in every step, would make packing slow.
    if (half.scalar_type() == c10::kHalf && writes == 0 && values.numel() == half.numel()) {
      packed = PackedRest::of(values, half.copy_(values));
      return;
    }
    // That remainder adds nothing.
    rest = half.scalar_type() == c10::kBFloat16
               ? half.new_full(half.sizes(), std::numeric_limits<std::int16_t>::min(), c10::kShort)
               : read(0, half.numel(), false);
  }
  packed.reset();
  const std::int64_t count = values.numel();
  if (is_remainder() && !sharded) {
    return recode(element(half, first), element(rest, first), values.data_ptr(), count, true,
                  half.device());
  }
  const at::Tensor kept = is_remainder() ? rest.new_empty({count}) : values;
  if (is_remainder()) {
    recode(element(half, first), kept.data_ptr(), values.data_ptr(), count, true, half.device());
  } else {
    half.narrow(0, first, count).copy_(values);
  }
  if (const auto [from, known] = overlap(*this, first, count); known > 0) {
    rest.narrow(0, from - begin, known).copy_(kept.narrow(0, from - first, known));
  }
}

at::Tensor precise(const at::Tensor& parameter) {
  const Master* master = Master::of(parameter);
  if (master == nullptr) return parameter.detach();
  return master->read(0, master->half.numel(), true)
      .as_strided(parameter.sizes(), parameter.strides(), parameter.storage_offset());
}

void take_raw_writes(const std::vector<const Master*>& masters) {
  std::vector<kernels::Flow> flows;
  for (const Master* master : masters) {
    if (master->shared) continue;
    flows.push_back({.from = element(master->half, master->begin),
                     .onto = master->rest.const_data_ptr(),
                     .to = master->rest.data_ptr(),
                     .size = master->rest.numel(),
                     .from_type = kernels::type_of(master->half.scalar_type())});
  }
  if (!flows.empty())
    kernels::blend(flows, {.mix = kernels::Mix::reconcile}, masters[0]->half.device());
}

std::string half_source_refusal(const Master& master) {
  return "'" + master.name +
         "' was to be overwritten with half values, which would round its fp32 master away. Keep "
         "those values in fp32: make copies with clone() or a *_like() call rather than from "
         "options() or dtype(), compute from to(torch::kFloat), and give index_put_() its number "
         "as a torch::tensor(). If they are meant to be that coarse, write to(torch::kFloat) of "
         "them";
}

std::string sharded_write_refusal(const Master& master) {
  return "'" + master.name +
         "' was to be changed, but its master is sharded over ranks, so this rank would round it "
         "away. Write inside fp32_weights() or initialize(), or call unshard_masters() once after "
         "attaching";
}

}  // namespace lockstep::detail
