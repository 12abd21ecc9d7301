#include "kernels/norm/covariance.h"

#include "kernels/conv/conv.h"

namespace kancil {
namespace {

constexpr int64_t kLongestSum = 4096;  // positions in a share. The shares combine in double
constexpr int64_t kSampled = 64;       // positions whose mean is the shift
constexpr int64_t kTableRows = 3;      // the mean, the gain and the bias
constexpr float kOne = 1;

}  // namespace

Covariance::Covariance(const Layout& x, int threads, Kernel& kernel)
    : planes_(planes(x.shape(), *x.format())),
      matrix_(by_positions(x.shape(), *x.format(), false)),
      channels_(x.shape()[1]),
      pitch_(round_up(channels_, 16)),
      tile_(std::clamp<int64_t>(8192 / pitch_, 64, 256)),
      share_size_((channels_ + 1) * pitch_),
      shares_(at_most(kLongestSum, {0, planes_.batch * planes_.positions}, 1)) {
  shares_.parts = std::min(round_up(shares_.parts, threads), ceil_div(shares_.whole.count, 64));
  sums_ = kernel.reserve(shares_.parts * share_size_);
  tables_ = kernel.reserve(planes_.blocks * kTableRows * planes_.lanes);
  rooms_ = kernel.reserve(threads * tile_ * pitch_);
  offsets_ = kernel.reserve(pitch_);
  kernel.tasks = shares_.parts;
}

// Calls body(some positions of one sample, their share's sums, thread).
void Covariance::each_tile(const Call& call, auto body) const {
  parallel_for(shares_.parts, shares_.longest() * pitch_, [&](int64_t share, int thread) {
    float* sums = call.temporary(sums_) + share * share_size_;
    std::fill_n(sums, share_size_, 0.f);
    const Range whole = shares_[share];
    for (int64_t first = whole.first, count; first < whole.end(); first += count) {
      const int64_t left = std::min(whole.end(), view(nullptr).run_end(first)) - first;
      count = ceil_div(left, ceil_div(left, tile_));
      body(Range{first, count}, View{sums, {pitch_}, {1}}, thread);
    }
  });
}

double Covariance::mean_of_shares(const Call& call, int64_t row, int64_t column) const {
  const float* cell = call.temporary(sums_) + row * pitch_ + column;
  double sum = 0;
  for (int64_t share = 0; share < shares_.parts; ++share) sum += cell[share * share_size_];
  return sum / shares_.whole.count;
}

void Covariance::measure(const Call& call, const float* x, float* centred, float* shift,
                         float* drift, float* covariance) const {
  const int64_t lanes = planes_.lanes, plane = planes_.positions * lanes, channels = channels_;
  const auto table = [&](int64_t i) { return call.temporary(tables_) + i * kTableRows * lanes; };
  parallel_for(planes_.blocks, 16 * kSampled * lanes, [&](int64_t block, int) {
    double sums[16] = {};
    for (int64_t i = 0; i < kSampled; ++i) {
      const float* cell = view(x).at(i * 2654435761 % shares_.whole.count, block * lanes);
      for (int64_t lane = 0; lane < lanes; ++lane) sums[lane] += cell[lane];
    }
    float* own = table(block);
    for (int64_t lane = 0; lane < lanes; ++lane) {
      own[simd::kMean * lanes + lane] = sums[lane] / kSampled;
      own[simd::kGain * lanes + lane] = 1, own[simd::kBias * lanes + lane] = 0;
    }
    std::copy_n(own, std::min(lanes, channels - block * lanes), shift + block * lanes);
  });
  const View made = view(centred);
  each_tile(call, [&](Range rows, const View& sums, int) {
    const int64_t length = rows.count * lanes, start = made.offset(rows.first, 0);
    for (int64_t block = 0; block < planes_.blocks; ++block)
      simd::loops<simd::NormLoops>().apply(
          {start + block * plane, 1, 0, length, lanes, lanes, false, length},
          {x, nullptr, centred, -INFINITY, INFINITY, false}, table(block));
    simd::Product p{};
    const auto add = [&](const View& left, Range down, int64_t column) {
      multiply_block(p, left, made, sums, {down, {column, channels - column}, rows},
                     {.addend = sums.data});
    };
    // Only the upper triangle, and below it the sum of each channel.
    for (int64_t i = 0; i < channels; i += lanes)
      add(made.turned(), {i, std::min(lanes, channels - i)}, i);
    add({&kOne, {0}, {0}}, {channels, 1}, 0);
  });
  for (int64_t i = 0; i < channels; ++i) drift[i] = mean_of_shares(call, channels, i);
  parallel_for(channels, channels * shares_.parts, [&](int64_t task, int) {
    const int64_t i = task % 2 ? channels - 1 - task / 2 : task / 2;
    for (int64_t j = i; j < channels; ++j)
      covariance[i * channels + j] = covariance[j * channels + i] =
          mean_of_shares(call, i, j) - double(drift[i]) * drift[j];
  });
}

void Covariance::times(const Call& call, const float* centred, const float* drift, float* columns,
                       int64_t count) const {
  float* offsets = call.temporary(offsets_);
  for (int64_t j = 0; j < count; ++j) {
    double mean = 0;
    for (int64_t i = 0; i < channels_; ++i) mean += double(drift[i]) * columns[i * count + j];
    offsets[j] = -mean;
  }
  const Range all{0, channels_}, some{0, count};
  each_tile(call, [&](Range rows, const View& sums, int thread) {
    const View y{
        call.temporary(rooms_) + thread * tile_ * pitch_, {pitch_}, {1}, false, rows.first};
    simd::Product p{};
    multiply_block(p, view(centred), {columns, {count}, {1}}, y, {rows, some, all}, {offsets});
    multiply_block(p, view(centred).turned(), y, sums, {all, some, rows}, {.addend = sums.data});
  });
  parallel_for(channels_, count * shares_.parts, [&](int64_t i, int) {
    for (int64_t j = 0; j < count; ++j) columns[i * count + j] = mean_of_shares(call, i, j);
  });
}

}  // namespace kancil
