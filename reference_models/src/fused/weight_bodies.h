#pragma once

// From a network's parameters to the matrices that it multiplies by, and back for the gradients.
// See Note [Fused bodies].

#include "fused/body.h"

namespace lockstep::reference_models::fused {

/// What a convolution's gain does to each row.
enum class Scaling : std::uint8_t {
  none,
  /// weight * gain / |weight|
  normalized,
  /// The weight and the bias are both multiplied by exp(3 * gain).
  exponential
};

/// Rows of one convolution, and their place in a joined matrix. Each array starts at the first.
struct Piece {
  Array weight;
  Array gain;
  Array bias;
  /// For the backward, the matrix's gradient.
  Array matrix;
  /// The joined biases. For the backward, the gradient of the product, whose rows sum to theirs.
  Array addend;
  /// For the backward. These have their parameters' types.
  void* weight_grad;
  void* gain_grad;
  void* bias_grad;
  std::int32_t rows;
  std::int32_t columns;
  std::int32_t stride;
  Scaling scaling;
};

/// A line for each row. The table is a kernel's argument, so there is nothing to upload.
struct Pieces {
  /// As many as fit the 4 KB that every GPU allows.
  static constexpr int kCapacity = 32;
  static constexpr int kThreads = 128;

  Piece items[kCapacity];  // device code cannot index std::array
  int count = 0;

  Extent extent() const {
    Extent all{0, 0};
    for (int k = 0; k < count; ++k) {
      all.lines += items[k].rows;
      all.elements += int64_t{items[k].rows} * items[k].columns;
    }
    return all;
  }

  /// Turns `line` into a row of the piece.
  LOCKSTEP_BODY const Piece& find(int64_t& line) const {
    int k = 0;
    while (line >= items[k].rows) line -= items[k++].rows;
    return items[k];
  }

  template <class Team, class Stored>
  LOCKSTEP_BODY static double norm_of(const Team& team, const Stored* row, int64_t columns) {
    return ::sqrt(team.sum(Stored{}, 0, columns, [&](auto lanes, int64_t i) {
      const auto value = lanes.load(row + i);
      return value * value;
    }));
  }
};

struct JoinWeights : Pieces {
  static constexpr const char* kName = "lockstep::join_weights";

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t row) const {
    const Piece& piece = find(row);
    with_pair(piece.weight.type, piece.matrix.type, [&](auto in, auto out) {
      const auto* from = piece.weight.from(in, row * piece.columns);
      auto* to = piece.matrix.from(out, row * piece.stride);
      const double common =
          piece.scaling == Scaling::exponential ? ::exp(3 * piece.gain.get(row)) : 1;
      const auto factor = static_cast<Real<decltype(out)>>(
          piece.scaling == Scaling::normalized
              ? piece.gain.get(row) / norm_of(team, from, piece.columns)
              : common);
      team.each(out, 0, piece.columns,
                [&](auto lanes, int64_t i) { lanes.store(to + i, lanes.load(from + i) * factor); });
      team.once([&] { piece.addend.set(row, piece.bias.get(row) * common); });
    });
  }
};

struct JoinWeightsBackward : Pieces {
  static constexpr const char* kName = "lockstep::join_weights_backward";

  /// The length of a row of the products.
  int64_t positions = 0;

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t row) const {
    const Piece& piece = find(row);
    with_pair(piece.weight.type, piece.matrix.type,
              [&](auto own, auto joined) { split(team, piece, row, own, joined); });
  }

  template <class Team, class Own, class Joined>
  LOCKSTEP_BODY void split(const Team& team, const Piece& piece, int64_t row, Own own,
                           Joined joined) const {
    const Own* weight = piece.weight.from(own, row * piece.columns);
    const Joined* grad = piece.matrix.from(joined, row * piece.stride);
    const Joined* product_grad = piece.addend.from(joined, row * positions);
    double bias_grad = team.sum(
        joined, 0, positions, [&](auto lanes, int64_t i) { return lanes.load(product_grad + i); });
    // weight_grad = (grad - weight * along) * factor
    double along = 0;
    double factor = 1;
    double gain_grad = 0;
    if (piece.scaling != Scaling::none) {
      const double dot = team.sum(own, 0, piece.columns, [&](auto lanes, int64_t i) {
        return lanes.load(grad + i) * lanes.load(weight + i);
      });
      if (piece.scaling == Scaling::normalized) {
        const double norm = norm_of(team, weight, piece.columns);
        gain_grad = dot / norm;
        along = gain_grad / norm;
        factor = piece.gain.get(row) / norm;
      } else {
        factor = ::exp(3 * piece.gain.get(row));
        gain_grad = 3 * factor * (dot + piece.bias.get(row) * bias_grad);
        bias_grad *= factor;
      }
    }
    Own* to = static_cast<Own*>(piece.weight_grad) + row * piece.columns;
    const auto shrink = static_cast<Real<Own>>(along);
    const auto stretch = static_cast<Real<Own>>(factor);
    team.each(own, 0, piece.columns, [&](auto lanes, int64_t i) {
      lanes.store(to + i, (lanes.load(grad + i) - lanes.load(weight + i) * shrink) * stretch);
    });
    team.once([&] {
      Array{piece.bias_grad, piece.bias.type}.set(row, bias_grad);
      if (piece.scaling != Scaling::none)
        Array{piece.gain_grad, piece.gain.type}.set(row, gain_grad);
    });
  }
};

static_assert(sizeof(JoinWeightsBackward) <= 4000);

}  // namespace lockstep::reference_models::fused
