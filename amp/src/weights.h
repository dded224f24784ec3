#pragma once

#include <lockstep/amp/detail/engine.h>

#include <functional>
#include <vector>

namespace lockstep::amp::detail {

/// The half weights and their masters, and which part of each parameter this rank updates.
class Weights {
 public:
  /// A run of a parameter's elements, in memory order.
  struct Range {
    std::int64_t begin = 0;
    std::int64_t size = 0;
  };

  Weights(const Config& config, const ParameterSet& parameters, Shards shards);
  /// Widens what was cast, without communicating.
  ~Weights();
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;

  void cast();
  /// Takes in new parameters and writes to exposed masters, and notices a torch::load.
  void refresh();

  bool sharded() const { return shards_.count > 1; }
  bool was_cast(std::size_t index) const { return entries_[index].cast; }
  Range own(std::size_t index) const { return entries_[index].own; }
  /// Of own(index), 1-D; undefined when the parameter has none.
  const at::Tensor& master(std::size_t index) const { return entries_[index].master; }
  /// The master with the parameter's shape, for the host.
  const at::Tensor& expose(std::size_t index);

  /// Takes the weights for the masters wherever the host has written to them.
  void take_writes(const std::vector<std::size_t>& indices);
  /// Rounds the masters into the weights.
  void publish(const std::vector<std::size_t>& indices);
  /// Sends this rank's parts of these weights to the others.
  void share(const std::vector<std::size_t>& indices);

  /// Passes `use` each whole tensor, with its parameter's shape, given this rank's `part` of it.
  void gather(const std::vector<std::size_t>& indices,
              const std::function<at::Tensor(std::size_t)>& part,
              const std::function<void(std::size_t, const at::Tensor&)>& use) const;
  /// This rank's part of a tensor with the parameter's shape.
  at::Tensor part_of(std::size_t index, const at::Tensor& whole, c10::ScalarType dtype) const;

  StateDict read(bool keep) const;
  void check(const StateDict& weights) const;
  void load(const StateDict& weights);
  /// Collective. Gives the parameters their masters' values, as fp32.
  void restore();

 private:
  struct Entry {
    bool cast = false;
    /// The parameter's place in a run of parameters that is split evenly among ranks.
    std::int64_t start = 0;
    std::int64_t shard_size = 1;
    Range own;
    at::Tensor master;
    at::Tensor exposed;
    std::int64_t exposed_version = 0;
    const void* data = nullptr;
  };

  void adopt();
  void adopt_run(const std::vector<std::size_t>& indices);
  void check_storage(std::size_t index);
  Range range(std::size_t index, int rank) const;
  at::Tensor own_weight(std::size_t index) const;
  void* own_data(std::size_t index) const;
  at::Tensor precise(std::size_t index) const;
  void exchange(const std::vector<std::size_t>& indices,
                const std::vector<at::Tensor>& wholes) const;
  std::vector<std::size_t> with_masters() const;

  const Config& config_;
  const ParameterSet& parameters_;
  Shards shards_;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> cast_buffers_;
};

}  // namespace lockstep::amp::detail
