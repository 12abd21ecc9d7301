// Walks a tensor's memory a tile at a time, with operands that broadcast to it.
#pragma once

#include "kernels/kernel.h"
#include "kernels/odometer.h"
#include "simd/elementwise.h"

namespace kancil {

class Broadcast {
 public:
  static constexpr size_t kMostOperands = 12;

  // `rows` dense rows of `count`, from element `at` of the result.
  struct Tile {
    int64_t at, rows, count;
    std::array<simd::Operand, kMostOperands> operands;
  };

  // Whether each operand has the result's shape, or one element. If not, the result needs a Format.
  static bool is_flat(const std::vector<Layout>& operands, const Shape& result);
  // That of a full-size operand, one that is not plain if there is a choice. It is bfloat16 only if
  // all those are.
  static Layout followed(const std::vector<Layout>& operands, const Layout& plain);

  Broadcast(const std::vector<Layout>& operands, const Layout& result);

  // Calls body(tile) for tiles of at most `most` elements, which cover the result's [begin, end).
  template <class Body>
  void each(void* const* data, int64_t begin, int64_t end, int64_t most, Body body) const {
    const size_t operands = layouts.size();
    const bool flat = rows.extent == 1;
    Tile tile;  // clearing it would cost as much as a short function of it
    for (tile.at = begin; tile.at < end; tile.at += tile.rows * tile.count) {
      const int64_t line = flat ? 0 : tile.at / columns.extent,
                    plane = flat ? 0 : line / rows.extent;
      const int64_t column = tile.at - line * columns.extent, row = line - plane * rows.extent;
      const int64_t room = std::min(most, end - tile.at);
      tile.count = std::min(room, columns.extent - column);
      tile.rows =
          flat || tile.count < columns.extent ? 1 : std::min(room / tile.count, rows.extent - row);
      int64_t offsets[kMostOperands];
      for (size_t i = 0; i < operands; ++i)
        offsets[i] = row * rows.steps[i] + column * columns.steps[i];
      planes.add_offsets(plane, offsets, operands);
      for (size_t i = 0; i < operands; ++i)
        tile.operands[i] = {advance(data[i], offsets[i], half_[i]), rows.steps[i],
                            columns.steps[i] != 0, half_[i]};
      body(tile);
    }
  }

  // The same for all of the result, on all threads.
  template <class Body>
  void all(void* const* data, int64_t most, Body body) const {
    // A task is several short rows, or part of a long one.
    const int64_t size = columns.extent < 8192 ? 8192 / columns.extent * columns.extent : 8192;
    parallel_for(ceil_div(stored_, size), std::min(size, stored_), [&](int64_t task, int) {
      each(data, task * size, std::min((task + 1) * size, stored_), most, body);
    });
  }

  std::vector<Layout> layouts;  // that the operands must have
  // The result's axes of memory, joined where all operands allow, with each operand's steps.
  Odometer<kMostOperands> planes;
  Odometer<kMostOperands>::Wheel rows, columns;

 private:
  std::array<bool, kMostOperands> half_{};
  int64_t stored_;
};

}  // namespace kancil
