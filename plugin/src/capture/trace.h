#pragma once

#include <lockstep/core/detail/operator_watch.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace lockstep::detail {

/// What one eager run of a body did, as far as a recording would fix it: each operator with its
/// shapes and scalars, which earlier result it reads, and the memory of any other tensor.
class Trace {
 public:
  explicit Trace(c10::Device device) : device_(device) {}

  void add(const Operation& operation);
  /// For an operator that is no part of the body, but whose results the body may read.
  void pass_over(const Operation& operation);

  /// Notes an obstacle, unless there is one.
  void object(const std::string& obstacle);
  /// The first thing that no recording could repeat, or nothing.
  const std::string& obstacle() const { return obstacle_; }
  /// The first change since an earlier run, or nothing.
  std::string change_since(const Trace& earlier) const;
  /// Whether the tensors from outside the body still have their memory.
  bool is_intact() const;
  /// Ends the trace, and forgets what only add() needs.
  void close();

 private:
  struct Line {
    const c10::FunctionSchema* schema;
    std::vector<std::string> arguments;
  };
  struct Memory {
    /// Keeps the storage's address from being given to another.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    bool outside;
    const void* data;
    /// Given when the body first reads it.
    std::int64_t number = -1;
    /// Made by an operator on the device, although it may lie on the host. Attention returns its
    /// random seed so, and keeps that on the device in a recording.
    bool from_device = false;
  };

  Memory& memory_of(const at::Tensor& tensor, bool outside);
  bool is_from_device(const at::Tensor& tensor) const;
  std::string describe(const c10::IValue& value);
  std::string describe(const at::Tensor& tensor);
  void check_devices(const Operation& operation);

  c10::Device device_;
  std::vector<Line> lines_;
  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
  std::int64_t numbered_ = 0;
  std::string obstacle_;
};

}  // namespace lockstep::detail
