#include "whitening.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

#include "mel_scale.h"

namespace lockstep::reference_models::detail {
namespace {

constexpr int64_t kFiltersPerFrame = 2;
/// Smoothing the spectrum by this much bounds how long the inverse rings.
constexpr double kSmoothingHertz = 10;
constexpr double kRingingSeconds = 0.25;
/// White noise 70 dB down keeps the autocorrelation positive definite.
constexpr double kNoiseFloor = 1e-7;

int64_t prediction_order(const ModelConfig& config) {
  if (config.prior != Prior::spectrum) return config.pre_emphasis != 0 ? 1 : 0;
  // A period of 160 Hz: the low bands show the harmonics of such a voice, not only its formants.
  return std::min({config.audio.sample_rate / 160, config.audio.hop - 1, int64_t{255}});
}

/// [mels, bins]: each bin's power as a mixture of the bands'. The outer bands stand for all beyond.
at::Tensor bins_from_bands(const ModelConfig& config) {
  auto shares = mel_triangles(config, /*unit_area=*/false);
  const auto missing = (1 - shares.sum(0)).clamp_min(0);
  const AudioConfig audio = config.resolved_audio();
  const auto is_low = bin_frequencies(audio) < (audio.fmin + audio.fmax) / 2;
  shares[0] += missing * is_low;
  shares[-1] += missing * ~is_low;
  return shares;
}

/// The autocorrelation of a signal that pre-emphasis turns into white noise of deviation 1.
at::Tensor emphasis_lags(double emphasis, int64_t order, const at::TensorOptions& options) {
  return at::pow(emphasis, at::arange(order + 1, options)) / (1 - emphasis * emphasis);
}

at::Tensor band_lags(const ModelConfig& config, int64_t order) {
  const double radians = 2 * std::numbers::pi / static_cast<double>(config.audio.sample_rate);
  const auto angles = bin_frequencies(config.audio).unsqueeze(1) * radians;
  const auto shares = bins_from_bands(config) / angles.size(0);
  if (config.prior == Prior::energy) {
    const double a = config.pre_emphasis;
    return shares.mm(1 + a * a - 2 * a * angles.cos()) * emphasis_lags(a, order, at::kDouble);
  }
  const auto lags = at::arange(order + 1, at::kDouble);
  const auto smoothing = ((lags * (radians * kSmoothingHertz)).square() / -2).exp();
  smoothing[0] += kNoiseFloor;
  return shares.mm((angles * lags).cos()) * smoothing;
}

}  // namespace

Whitening::Whitening(const ModelConfig& config)
    : config_(config),
      order_(prediction_order(config)),
      block_(config.audio.hop / std::gcd(config.audio.hop, kFiltersPerFrame)) {
  if (config.prior != Prior::standard) band_lags_ = band_lags(config, order_).t();
}

/// [order + 1, batch, blocks]
at::Tensor Whitening::autocorrelation(const at::Tensor& mel) {
  if (!band_lags_.defined()) {
    return emphasis_lags(config_.pre_emphasis, order_, mel.options().dtype(at::kDouble))
        .view({-1, 1, 1})
        .expand({-1, mel.size(0), mel.size(2) * config_.audio.hop / block_});
  }
  if (band_lags_.device() != mel.device()) band_lags_ = band_lags_.to(mel.device());
  const auto levels =
      interpolate_frames(config_, mel.detach().transpose(0, 1).to(at::kDouble), block_);
  return at::tensordot(band_lags_, noise_variance(config_, levels), {1}, {0});
}

/// Levinson's recursion, on all blocks at once. It passes through every lower order.
Whitening::Filters Whitening::filters(const at::Tensor& mel) {
  const auto lags = autocorrelation(mel);
  const auto taps = at::zeros(lags.sizes(), lags.options());
  const auto start = at::zeros({order_, order_, mel.size(0)}, lags.options());
  taps[order_].fill_(1);
  auto error = lags[0];
  for (int64_t m = 0; m < order_; ++m) {
    const auto known = taps.slice(0, order_ - m);
    start[m].slice(0, 0, m + 1).copy_(known.select(2, 0) * error.select(1, 0).rsqrt());
    const auto miss = (known * lags.slice(0, 1, m + 2)).sum(0);
    const auto reflection = miss / error;
    taps.narrow(0, order_ - m - 1, m + 1).addcmul_(known.flip(0), reflection, -1);
    error = at::addcmul(error, reflection, miss, -1);
  }
  return {(taps * error.rsqrt()).permute({1, 2, 0}), start.permute({2, 0, 1})};
}

Transformed Whitening::operator()(const at::Tensor& audio, const at::Tensor& mel) {
  const auto [steady, start] = filters(mel);
  const auto x = audio.to(at::kDouble);
  const auto stretches = at::constant_pad_nd(x, {order_, 0}).unfold(1, order_ + block_, block_);
  const auto points = static_cast<int64_t>(std::bit_ceil<uint64_t>(order_ + block_));
  const auto filtered =
      at::fft_irfft(at::fft_rfft(stretches, points) * at::fft_rfft(steady, points).conj(), points);
  const auto joined = [&](const at::Tensor& first, const at::Tensor& blocks) {
    return at::cat({first, blocks.flatten(1).slice(1, order_)}, 1);
  };
  const auto white = joined(start.bmm(x.slice(1, 0, order_).unsqueeze(2)).squeeze(2),
                            filtered.slice(2, 0, block_));
  const auto gains =
      joined(start.diagonal(0, 1, 2), steady.slice(2, order_).expand({-1, -1, block_}));
  return {white.to(audio.scalar_type()), gains.log().sum().view(1).to(audio.scalar_type())};
}

at::Tensor Whitening::invert(const at::Tensor& white, const at::Tensor& mel) {
  const Filters found = filters(mel);
  const Filters on_cpu{found.steady.cpu().contiguous(), found.start.cpu()};
  const auto steady = on_cpu.steady.accessor<double, 3>();
  const auto start = on_cpu.start.accessor<double, 3>();
  const auto audio = white.detach().to(at::kCPU, at::kDouble, false, /*copy=*/true);
  auto signals = audio.accessor<double, 2>();
  for (int64_t b = 0; b < audio.size(0); ++b) {
    auto x = signals[b];
    for (int64_t t = 0; t < x.size(0); ++t) {
      const int64_t known = std::min(t, order_);
      const auto taps = t < order_ ? start[b][t] : steady[b][t / block_];
      double rest = x[t];
      for (int64_t k = 0; k < known; ++k) rest -= taps[k] * x[t - known + k];
      x[t] = rest / taps[known];
    }
  }
  return audio.to(white.options());
}

int64_t Whitening::context_frames() const {
  if (!active()) return 0;
  const double samples = config_.prior == Prior::spectrum
                             ? kRingingSeconds * static_cast<double>(config_.audio.sample_rate)
                         : order_ > 0 ? std::log(1e-7) / std::log(config_.pre_emphasis)
                                      : 0;
  return static_cast<int64_t>(samples) / config_.audio.hop + 2;
}

}  // namespace lockstep::reference_models::detail
