#include "archives/archive.h"

#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/sparse_coo_tensor.h>
#include <torch/csrc/jit/frontend/script_type_parser.h>

#include <bit>

#include "archives/byte_reader.h"
#include "archives/pickle.h"

namespace lockstep::detail {
namespace {

using torch::serialize::InputArchive;
using Kind = Pickled::Kind;

// Only the reader that runs scripts can fill an InputArchive, but an explicit instantiation may
// name a private member.
torch::jit::Module& root_of(InputArchive& archive);
template <torch::jit::Module InputArchive::*kRoot>
struct RootAccess {
  friend torch::jit::Module& root_of(InputArchive& archive) { return archive.*kRoot; }
};
template struct RootAccess<&InputArchive::module_>;

const Pickled& item(const Pickled& node, std::size_t index) {
  require_well_formed(index < node.items.size());
  return *node.items[index];
}

std::vector<std::int64_t> numbers(const Pickled& tuple) {
  require_well_formed(tuple.items.size() <= 64);
  std::vector<std::int64_t> list;
  for (const Pickled* one : tuple.items) list.push_back(one->number);
  return list;
}

c10::ScalarType storage_type(std::string_view global) {
  for (int k = 0; k < static_cast<int>(c10::ScalarType::Undefined); ++k) {
    const auto type = static_cast<c10::ScalarType>(k);
    if (!c10::isQIntType(type) && global == c10::str("torch\n", c10::toString(type), "Storage"))
      return type;
  }
  throw CheckpointError("its archive holds a tensor that is quantized, or of an unknown type");
}

class Builder {
 public:
  Builder(std::string_view zip, c10::Device device)
      : members_(stored_members(zip)), device_(device), allowance_(32 * zip.size() + (16 << 20)) {}

  torch::jit::Module root() {
    std::deque<Pickled> nodes;
    return value(parse_pickle(members_["data.pkl"], nodes), 0).toModule();
  }

 private:
  /// A pickle can name one value many times, and a tensor can repeat one element.
  void spend(std::uint64_t count, std::uint64_t bytes = 1) {
    if (count > allowance_ / bytes)
      throw CheckpointError("its archive would take memory out of proportion to its size");
    allowance_ -= count * bytes;
  }

  c10::IValue value(const Pickled& node, int depth, const c10::TypePtr& type = nullptr) {
    if (depth > 64) throw CheckpointError("its archive is nested too deeply");
    spend(64 + node.text.size());
    const auto inner = [&](std::size_t k) {
      return type && k < type->containedTypes().size() ? type->containedType(k)
                                                       : c10::AnyType::get();
    };
    switch (node.kind) {
      case Kind::none:
        return {};
      case Kind::flag:
        return node.number != 0;
      case Kind::whole:
        return node.number;
      case Kind::real:
        return std::bit_cast<double>(node.number);
      case Kind::text:
        return std::string(node.text);
      case Kind::tuple:
      case Kind::list: {
        c10::impl::GenericList list(inner(0));
        for (const Pickled* one : node.items) list.push_back(value(*one, depth + 1));
        if (node.kind == Kind::list) return list;
        return c10::ivalue::Tuple::create(list.vec());
      }
      case Kind::dict: {
        c10::impl::GenericDict dict(inner(0), inner(1));
        for (std::size_t k = 0; k < node.items.size(); k += 2)
          dict.insert(value(item(node, k), depth + 1), value(item(node, k + 1), depth + 1));
        return dict;
      }
      case Kind::object:
        return module(item(node, 1), depth + 1)._ivalue();
      case Kind::call:
        return call(item(node, 0).text, item(node, 1), depth + 1);
      default:
        throw CheckpointError("its archive holds a class or a storage by itself");
    }
  }

  torch::jit::Module module(const Pickled& state, int depth) {
    spend(1024);
    torch::jit::Module made("__torch__.Module", unit_, /*shouldMangle=*/true);
    for (std::size_t k = 0; state.kind == Kind::dict && k < state.items.size(); k += 2) {
      const c10::IValue attribute = value(item(state, k + 1), depth);
      made.register_attribute(value(item(state, k), depth).toStringRef(),
                              c10::unshapedType(attribute.type()), attribute);
    }
    return made;
  }

  c10::IValue call(std::string_view function, const Pickled& arguments, int depth) {
    const auto argument = [&](std::size_t k, const c10::TypePtr& type = nullptr) {
      return value(item(arguments, k), depth, type);
    };
    static const std::map<std::string_view, c10::TypePtr> lists{
        {"torch.jit._pickle\nbuild_intlist", c10::ListType::ofInts()},
        {"torch.jit._pickle\nbuild_doublelist", c10::ListType::ofFloats()},
        {"torch.jit._pickle\nbuild_boollist", c10::ListType::ofBools()},
        {"torch.jit._pickle\nbuild_tensorlist", c10::ListType::ofTensors()}};
    if (lists.contains(function)) return argument(0, lists.at(function));
    if (function == "torch.jit._pickle\nrestore_type_tag")
      return argument(0, torch::jit::ScriptTypeParser().parseType(
                             std::string(item(arguments, 1).text.substr(0, 500))));
    if (function == "torch._utils\n_rebuild_tensor_v2") return tensor(arguments, depth);
    if (function == "torch._utils\n_rebuild_sparse_tensor" &&
        item(arguments, 0).number == static_cast<int>(c10::kSparse)) {
      const at::Tensor indices = argument(3).toTensor();
      const at::Tensor values = argument(4).toTensor();
      const auto sizes = numbers(item(arguments, 1));
      at::_validate_sparse_coo_tensor_args(indices, values, sizes);
      return at::sparse_coo_tensor(indices, values, sizes, values.options().layout(c10::kSparse));
    }
    if (function == "torch\ndevice") return c10::Device(argument(0).toStringRef());
    if (function == "builtins\ncomplex")
      return c10::complex<double>(argument(0).toDouble(), argument(1).toDouble());
    throw CheckpointError(
        "its archive holds something other than numbers, text, tensors and lists of them");
  }

  at::Tensor tensor(const Pickled& arguments, int depth) {
    const Pickled& storage = item(item(arguments, 0), 0);
    at::Tensor& all = storages_[item(storage, 2).text];
    if (!all.defined()) {
      const auto found = members_.find(c10::str("data/", item(storage, 2).text));
      const std::string_view bytes = found != members_.end() ? found->second : std::string_view();
      spend(bytes.size(), 4);
      const auto type = storage_type(item(storage, 1).text);
      all = at::empty({static_cast<std::int64_t>(bytes.size() / c10::elementSize(type))}, type);
      std::copy_n(bytes.data(), all.nbytes(), static_cast<char*>(all.data_ptr()));
      all = all.to(device_);
    }
    const auto sizes = numbers(item(arguments, 2));
    const auto strides = numbers(item(arguments, 3));
    require_well_formed(sizes.size() == strides.size());
    // LibTorch's own check of the bounds can overflow.
    const std::int64_t offset = item(arguments, 1).number;
    auto last = static_cast<double>(offset);
    for (std::size_t d = 0; d < sizes.size(); ++d)
      last += static_cast<double>(sizes[d] - 1) * static_cast<double>(strides[d]);
    at::Tensor view = all.as_strided(sizes, strides, offset).variable_data();
    require_well_formed(view.numel() == 0 || last < static_cast<double>(all.numel()));
    spend(view.numel(), 4 * view.element_size());
    if (arguments.items.size() > 6) {
      const auto flags = value(item(arguments, 6), depth).toGenericDict();
      view._set_conj(flags.contains("conj"));
      view._set_neg(flags.contains("neg"));
    }
    return view.requires_grad_(item(arguments, 4).number != 0);
  }

  std::map<std::string_view, std::string_view> members_;
  c10::Device device_;
  std::uint64_t allowance_;
  std::map<std::string_view, at::Tensor> storages_;
  std::shared_ptr<torch::jit::CompilationUnit> unit_ =
      std::make_shared<torch::jit::CompilationUnit>();
};

}  // namespace

InputArchive read_as_data(std::string_view zip, c10::Device device) {
  InputArchive archive;
  root_of(archive) = Builder(zip, device).root();
  return archive;
}

}  // namespace lockstep::detail
