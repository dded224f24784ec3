#pragma once

// The likelihood's arithmetic, in fp32 or fp64. A line is a channel, and each leaves its own term
// of the log-determinant. See Note [Fused bodies].

#include "fused/functions.h"

namespace lockstep::reference_models::fused {

struct Channels {
  /// Large teams, since the first blocks have few channels and long rows.
  static constexpr int kThreads = 512;

  int64_t channels = 0;
  int64_t positions = 0;
  Type type = Type::f32;

  Extent extent() const { return {channels, channels * positions}; }

  template <class Fn>
  LOCKSTEP_BODY void with_real(const Fn& fn) const {
    if (type == Type::f64) return fn(double{});
    return fn(float{});
  }
};

/// y = scale * (x + loc)
struct Normalize : Channels {
  static constexpr const char* kName = "lockstep::actnorm";

  Array x, loc, scale, y, logdet;

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t row) const {
    with_real([&](auto real) {
      const auto* from = x.from(real, row * positions);
      auto* to = y.from(real, row * positions);
      const auto offset = static_cast<decltype(real)>(loc.get(row));
      const auto factor = static_cast<decltype(real)>(scale.get(row));
      team.each(real, 0, positions, [&](auto lanes, int64_t i) {
        lanes.store(to + i, (lanes.load(from + i) + offset) * factor);
      });
    });
    team.once(
        [&] { logdet.set(row, ::log(::fabs(scale.get(row))) * static_cast<double>(positions)); });
  }
};

struct NormalizeBackward : Channels {
  static constexpr const char* kName = "lockstep::actnorm_backward";

  Array x, loc, scale, y_grad, logdet_grad, x_grad, loc_grad, scale_grad;

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t row) const {
    with_real([&](auto real) {
      const auto* input = x.from(real, row * positions);
      const auto* grad = y_grad.from(real, row * positions);
      auto* to = x_grad.from(real, row * positions);
      const auto offset = static_cast<decltype(real)>(loc.get(row));
      const auto factor = static_cast<decltype(real)>(scale.get(row));
      const double total = team.sum(real, 0, positions, [&](auto lanes, int64_t i) {
        const auto value = lanes.load(grad + i) * factor;
        lanes.store(to + i, value);
        return value;
      });
      const double moment = team.sum(real, 0, positions, [&](auto lanes, int64_t i) {
        return lanes.load(grad + i) * (lanes.load(input + i) + offset);
      });
      team.once([&] {
        loc_grad.set(row, total);
        scale_grad.set(row,
                       moment + logdet_grad.get(row) * static_cast<double>(positions) / factor);
      });
    });
  }
};

/// y = x * exp(log_scale) + shift, or its inverse. The other half, `kept`, is copied beside it.
struct Couple : Channels {
  static constexpr const char* kName = "lockstep::couple";

  bool inverse;
  Array kept, x, log_scale, shift, copy, y, logdet;

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t row) const {
    with_real([&](auto real) {
      const auto row_of = [&](const Array& array) { return array.from(real, row * positions); };
      const auto *other = row_of(kept), *from = row_of(x);
      const auto *logs = row_of(log_scale), *shifts = row_of(shift);
      auto *beside = row_of(copy), *to = row_of(y);
      const bool divide = inverse;
      const double total = team.sum(real, 0, positions, [&](auto lanes, int64_t i) {
        const auto log = divide ? -lanes.load(logs + i) : lanes.load(logs + i);
        const auto factor = exponential(log);
        const auto value = lanes.load(from + i);
        const auto offset = lanes.load(shifts + i);
        lanes.store(beside + i, lanes.load(other + i));
        lanes.store(to + i, divide ? (value - offset) * factor : value * factor + offset);
        return log;
      });
      team.once([&] { logdet.set(row, total); });
    });
  }
};

struct CoupleBackward : Channels {
  static constexpr const char* kName = "lockstep::couple_backward";

  bool inverse;
  Array x, log_scale, shift, y_grad, logdet_grad, x_grad, log_scale_grad, shift_grad;

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t row) const {
    with_real([&](auto real) {
      const auto row_of = [&](const Array& array) { return array.from(real, row * positions); };
      const auto *from = row_of(x), *logs = row_of(log_scale);
      const auto *shifts = row_of(shift), *grads = row_of(y_grad);
      auto *to = row_of(x_grad), *to_logs = row_of(log_scale_grad), *to_shifts = row_of(shift_grad);
      const auto direct = static_cast<decltype(real)>(logdet_grad.get(row));
      const bool divide = inverse;
      team.each(real, 0, positions, [&](auto lanes, int64_t i) {
        const auto log = lanes.load(logs + i);
        const auto grad = lanes.load(grads + i);
        const auto through = grad * exponential(divide ? -log : log);
        const auto value = lanes.load(from + i);
        lanes.store(to + i, through);
        lanes.store(to_shifts + i, divide ? -through : grad);
        lanes.store(to_logs + i, divide ? through * (lanes.load(shifts + i) - value) - direct
                                        : through * value + direct);
      });
    });
  }
};

/// log |det matrix| and its gradient, which is the inverse's transpose, by Gauss-Jordan elimination
/// in fp64. LibTorch's slogdet may wait for the device, so it cannot be captured.
struct LogDeterminant {
  static constexpr const char* kName = "lockstep::log_determinant";
  static constexpr int kThreads = 128;

  int64_t size;
  Array matrix, logdet, gradient;
  /// Two tableaus of [size, 2 * size]. Each step reads one and writes the other.
  double* work;

  Extent extent() const { return {1, size * size * size}; }

  template <class Team>
  LOCKSTEP_BODY void operator()(const Team& team, int64_t /*line*/) const {
    const int64_t width = 2 * size;
    const int64_t cells = size * width;
    // A team takes fp64 one element at a time.
    team.each(double{}, 0, cells, [&](auto /*lanes*/, int64_t i) {
      const int64_t row = i / width;
      const int64_t column = i % width;
      work[i] = column < size ? matrix.get(row * size + column) : column - size == row;
    });
    double total = 0;
    for (int64_t step = 0; step < size; ++step) {
      team.sync();
      const double* from = work + step % 2 * cells;
      double* to = work + (step + 1) % 2 * cells;
      int64_t best = step;
      for (int64_t row = step + 1; row < size; ++row) {
        if (::fabs(from[row * width + step]) > ::fabs(from[best * width + step])) best = row;
      }
      const double* pivot = from + best * width;
      total += ::log(::fabs(pivot[step]));
      team.each(double{}, 0, cells, [&](auto /*lanes*/, int64_t i) {
        const int64_t row = i / width;
        const double* own = from + (row == best ? step : row) * width;
        const double unit = pivot[i % width] / pivot[step];
        to[i] = row == step ? unit : own[i % width] - own[step] * unit;
      });
    }
    team.sync();
    const double* inverse = work + size % 2 * cells + size;
    team.each(double{}, 0, size * size, [&](auto /*lanes*/, int64_t i) {
      gradient.set(i, inverse[i % size * width + i / size]);
    });
    team.once([&] { logdet.set(0, total); });
  }
};

}  // namespace lockstep::reference_models::fused
