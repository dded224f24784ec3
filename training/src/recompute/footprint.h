#pragma once

#include <ATen/core/Generator.h>
#include <lockstep/core/detail/hash.h>
#include <lockstep/core/detail/operator_watch.h>

#include <map>
#include <unordered_set>

namespace lockstep::detail {

/// A tensor's count of writes at one moment, without a hold on its memory.
class Version {
 public:
  Version() = default;
  explicit Version(const at::Tensor& of)
      : counter_(of.unsafeGetTensorImpl()->version_counter()), value_(now()) {}

  bool has_changed() const { return now() != value_; }
  void restore() {
    if (has_changed()) counter_.set_version(value_);
  }

 private:
  std::uint32_t now() const { return counter_.enabled() ? counter_.current_version() : 0; }

  c10::VariableVersion counter_{c10::VariableVersion::DISABLED};
  std::uint32_t value_ = 0;
};

/// What one run of a recomputed body has read, written, drawn and computed. Its calls throw
/// UsageError as soon as it is clear that a later run cannot be, or is not, the same as the first.
class Footprint {
 public:
  /// `first` is that of the first run, unless this is.
  Footprint(const std::vector<at::Tensor>& inputs, const Footprint* first);

  void run(const std::function<void()>& body);
  /// For a tensor that autograd saves, which a custom kernel may have read unseen.
  void read(const at::Tensor& tensor);
  /// Whether it is from outside the body, which has written to it.
  bool has_written(const at::Tensor& tensor) const;

  /// Until the scope ends, buffers and generators are as this run found them.
  Scope rewind() const;

 private:
  using Key = c10::weak_intrusive_ptr<c10::StorageImpl>;
  /// A `blank` one was allocated by the body, and no operator has written to it.
  enum class Role : std::uint8_t { made, blank, input, read, written };
  struct Memory {
    Role role;
    /// The rest is for one from outside. A write through data() changes only the `sample`.
    Version version{};
    std::uint64_t sample = 0;
    c10::DimVector shape{};
    /// The same in every run.
    std::uint64_t identity = 0;
    /// LibTorch makes numbers and from_blob() tensors without an operator, so it may be the body's.
    bool may_be_own = false;

    bool is_made() const { return role <= Role::blank; }
  };

  void foresee(const Operation& operation);
  void see(const Operation& operation);
  void write(const at::Tensor& tensor, std::string_view by);
  void note(const at::Generator& generator);
  void add_to(Hash& hash, const c10::IValue& value, bool reads_values) const;
  void require_known(const Key& key, const Memory& memory) const;

  const Footprint* first_;
  std::map<Key, Memory> memories_;
  /// Each with its values before, in the order of the writes.
  std::vector<std::pair<at::Tensor, at::Tensor>> writes_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  /// A hash of each operator, and the sum of those that a later run may not leave out. The others
  /// may be filling a cache.
  std::unordered_set<std::uint64_t> operators_;
  std::uint64_t essential_ = 0;
  bool communicates_ = false;
};

/// Which part of its memory a tensor is.
std::uint64_t hash_place(const at::Tensor& tensor);

/// Ends a message on two runs that differ.
constexpr const char* kRepeatRemedy =
    ". The body must do the same again in backward, so pass it local variables as arguments or "
    "capture them by value. Until then leave its tensors, their requires_grad and its train() or "
    "eval() mode alone, as by writing x = x + y for x += y";

}  // namespace lockstep::detail
