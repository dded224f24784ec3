#pragma once

// What happens to a signal between two matrix products. See Note [Fused bodies].

#include "fused/functions.h"

namespace lockstep::reference_models::fused {

/// A [channels, batch, time] signal, and the convolution with "same" padding that reads it. That
/// reads its taps, [channels, kernel, batch, time]: a shifted copy for each column of the weight.
struct Taps {
  int64_t channels = 0;
  int64_t batch = 0;
  int64_t time = 0;
  int64_t kernel = 1;
  int64_t dilation = 1;

  LOCKSTEP_INLINE Tiles tiles() const { return {channels * batch, time}; }
  /// Tap k at time t is the signal at t + shift(k).
  LOCKSTEP_INLINE int64_t shift(int64_t tap) const { return (tap - kernel / 2) * dilation; }
  /// Where tap 0 of a row of tiles() starts, and how far it is to the next tap.
  LOCKSTEP_INLINE int64_t start(int64_t row) const {
    return (row + row / batch * (kernel - 1) * batch) * time;
  }
  LOCKSTEP_INLINE int64_t stride() const { return batch * time; }
  LOCKSTEP_INLINE Extent extent() const { return {tiles().lines(), channels * kernel * stride()}; }
};

/// signal = product + bias, or (that + previous) * scale; then a ReLU if asked; then the taps.
/// Without a product the signal is already there. It may be the product itself.
struct Activate {
  static constexpr const char* kName = "lockstep::activate";
  static constexpr int kThreads = 256;

  Taps shape{};
  Array product{};
  Bias bias{};
  /// Optional, as is `taps`. Both have the signal's type.
  Array previous{};
  double scale = 1;
  bool relu = false;
  Array signal{};
  Array taps{};

  Extent extent() const { return shape.extent(); }

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t line) const {
    const Tiles::Tile tile = shape.tiles()[line];
    if (product.data != nullptr) {
      with_pair(product.type, signal.type, [&](auto in, auto out) { finish(team, tile, in, out); });
    }
    if (taps.data == nullptr) return;
    team.sync();
    with_type(signal.type, [&](auto stored) { spread(team, tile, stored); });
  }

  template <class Team, class In, class Out>
  LOCKSTEP_BODY void finish(const Team& team, Tiles::Tile tile, In in, Out out) const {
    const int64_t start = tile.row * shape.time;
    const In* from = product.from(in, start);
    const Out* carry = previous.from(out, start);
    Out* to = signal.from(out, start);
    const auto offset = static_cast<Real<Out>>(bias.of(tile.row / shape.batch));
    const auto factor = static_cast<Real<Out>>(scale);
    const bool rectify = relu;
    team.each(out, tile.begin, tile.end, [&](auto lanes, int64_t i) {
      auto value = lanes.load(from + i) + offset;
      if (carry != nullptr) value = (value + lanes.load(carry + i)) * factor;
      if (rectify) value = value < 0 ? decltype(value){} : value;
      lanes.store(to + i, value);
    });
  }

  template <class Team, class Stored>
  LOCKSTEP_BODY void spread(const Team& team, Tiles::Tile tile, Stored stored) const {
    const int64_t time = shape.time;
    const Stored* from = signal.from(stored, tile.row * time);
    Stored* to = taps.from(stored, shape.start(tile.row));
    for (int64_t tap = 0; tap < shape.kernel; ++tap, to += shape.stride()) {
      const int64_t shift = shape.shift(tap);
      team.each(
          stored, greater(tile.begin, shift), lesser(tile.end, time + shift),
          [&](auto lanes, int64_t i) { lanes.store(to + (i - shift), lanes.load(from + i)); });
      // The padding lies at the start for a tap that looks back, and else at the end.
      team.each(stored, greater(tile.begin, shift < 0 ? 0 : time - shift),
                lesser(tile.end, shift < 0 ? -shift : time),
                [&](auto lanes, int64_t i) { lanes.store(to + i, decltype(lanes.load(to)){}); });
    }
  }
};

/// The gradient of Activate's product, from those of the taps and of the signal's other use.
struct ActivateBackward {
  static constexpr const char* kName = "lockstep::activate_backward";
  static constexpr int kThreads = 256;

  Taps shape{};
  Array taps_grad{};
  /// Optional, as is the signal that a ReLU left. Both have the type of `taps_grad`.
  Array signal_grad{};
  Array rectified{};
  double scale = 1;
  /// With one tap, it may be `taps_grad` itself.
  Array product_grad{};

  Extent extent() const { return shape.extent(); }

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t line) const {
    with_pair(taps_grad.type, product_grad.type,
              [&](auto in, auto out) { collect(team, shape.tiles()[line], in, out); });
  }

  template <class Team, class In, class Out>
  LOCKSTEP_BODY void collect(const Team& team, Tiles::Tile tile, In in, Out out) const {
    const int64_t start = tile.row * shape.time;
    const In* from = taps_grad.from(in, shape.start(tile.row));
    const In* carry = signal_grad.from(in, start);
    const In* mask = rectified.from(in, start);
    Out* to = product_grad.from(out, start);
    const auto factor = static_cast<Real<Out>>(scale);
    const int64_t step = shape.stride() - shape.dilation;
    // Time is cut into runs in each of which the same taps, first to last, read the signal.
    int64_t first = 0;
    int64_t last = 0;
    for (int64_t begin = tile.begin, end = 0; begin < tile.end; begin = end) {
      while (begin >= shape.time + shape.shift(first)) ++first;
      while (last + 1 < shape.kernel && shape.shift(last + 1) <= begin) ++last;
      end = lesser(tile.end, shape.time + shape.shift(first));
      if (last + 1 < shape.kernel) end = lesser(end, shape.shift(last + 1));
      const int64_t offset = first * shape.stride() - shape.shift(first);
      const int64_t more = last - first;
      team.each(out, begin, end, [&](auto lanes, int64_t i) {
        auto sum = lanes.load(from + (offset + i));
        for (int64_t k = 1; k <= more; ++k) sum += lanes.load(from + (offset + k * step + i));
        if (carry != nullptr) sum += lanes.load(carry + i);
        if (mask != nullptr) sum = lanes.load(mask + i) <= 0 ? decltype(sum){} : sum;
        lanes.store(to + i, sum * factor);
      });
    }
  }
};

/// Moves time into channels, or back: tap j at time t is the signal at kernel * t + j. `shape` has
/// the shorter time. LibTorch's copy is slow over so short an inner dimension.
struct Fold {
  static constexpr const char* kName = "lockstep::fold";
  static constexpr int kThreads = 256;

  Taps shape;
  bool back;
  Array signal, taps;

  Extent extent() const { return shape.extent(); }

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t line) const {
    const Tiles::Tile tile = shape.tiles()[line];
    const int64_t factor = shape.kernel;
    with_type(signal.type, [&](auto stored) {
      auto* spaced = signal.from(stored, tile.row * shape.time * factor);
      auto* packed = taps.from(stored, shape.start(tile.row));
      for (int64_t tap = 0; tap < factor; ++tap, ++spaced, packed += shape.stride()) {
        // A team takes fp64 one element at a time.
        if (back) {
          team.each(double{}, tile.begin, tile.end,
                    [&](auto /*lanes*/, int64_t i) { spaced[i * factor] = packed[i]; });
        } else {
          team.each(double{}, tile.begin, tile.end,
                    [&](auto /*lanes*/, int64_t i) { packed[i] = spaced[i * factor]; });
        }
      }
    });
  }
};

/// gated = tanh(filter) * sigmoid(gate). `halves` and `condition` each hold a term of the filter's
/// rows and then of the gate's, and `halves` is left with the two activations.
struct Gate {
  static constexpr const char* kName = "lockstep::gate";
  static constexpr int kThreads = 256;

  Tiles tiles;
  Array halves{};
  Bias bias{};
  Array condition{};
  Bias condition_bias{};
  Array gated{};

  Extent extent() const { return {tiles.lines(), 4 * tiles.rows * tiles.length}; }

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t line) const {
    const Tiles::Tile tile = tiles[line];
    const int64_t start = tile.row * tiles.length;
    const int64_t half = tiles.rows * tiles.length;
    with_type(gated.type, [&](auto stored) {
      auto* own = halves.from(stored, start);
      const auto* other = condition.from(stored, start);
      auto* to = gated.from(stored, start);
      const auto offset_of = [&](int64_t row) {
        return static_cast<Real<decltype(stored)>>(bias.of(row) + condition_bias.of(row));
      };
      const auto filter_offset = offset_of(tile.row);
      const auto gate_offset = offset_of(tiles.rows + tile.row);
      team.each(stored, tile.begin, tile.end, [&](auto lanes, int64_t i) {
        const auto both = [&](int64_t at) { return lanes.load(own + at) + lanes.load(other + at); };
        const auto filter = hyperbolic_tangent(both(i) + filter_offset);
        const auto gate = sigmoid(both(half + i) + gate_offset);
        lanes.store(own + i, filter);
        lanes.store(own + half + i, gate);
        lanes.store(to + i, filter * gate);
      });
    });
  }
};

struct GateBackward {
  static constexpr const char* kName = "lockstep::gate_backward";
  static constexpr int kThreads = 256;

  Tiles tiles;
  /// The two activations.
  Array halves{};
  Array skip_grad{};
  /// Optional.
  Array residual_grad{};
  Array halves_grad{};

  Extent extent() const { return {tiles.lines(), 2 * tiles.rows * tiles.length}; }

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t line) const {
    const Tiles::Tile tile = tiles[line];
    const int64_t start = tile.row * tiles.length;
    const int64_t half = tiles.rows * tiles.length;
    with_type(halves.type, [&](auto stored) {
      const auto* activations = halves.from(stored, start);
      const auto* skip = skip_grad.from(stored, start);
      const auto* residual = residual_grad.from(stored, start);
      auto* to = halves_grad.from(stored, start);
      team.each(stored, tile.begin, tile.end, [&](auto lanes, int64_t i) {
        auto grad = lanes.load(skip + i);
        if (residual != nullptr) grad += lanes.load(residual + i);
        const auto filter = lanes.load(activations + i);
        const auto gate = lanes.load(activations + half + i);
        lanes.store(to + i, grad * gate * (1.F - filter * filter));
        lanes.store(to + half + i, grad * gate * filter * (1.F - gate));
      });
    });
  }
};

}  // namespace lockstep::reference_models::fused
