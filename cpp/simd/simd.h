// Our own loops, on raw pointers and one thread. Each source here is compiled once per instruction
// set and exports a table of functions; `loops<Table>()` gives the one for this CPU.
//
// A `half` flag says that the tensors are bfloat16, which only the AVX-512 build reads. Arithmetic
// is always float32.
#pragma once

#include <cstdint>

namespace kancil::simd {

enum class Isa { baseline, avx2, avx512 };
Isa isa();

constexpr int lanes_of(Isa isa) { return 4 << static_cast<int>(isa); }

template <class Table, Isa>
const Table& built();

template <class Table>
const Table& loops() {
  return isa() == Isa::avx512 ? built<Table, Isa::avx512>()
         : isa() == Isa::avx2 ? built<Table, Isa::avx2>()
                              : built<Table, Isa::baseline>();
}

}  // namespace kancil::simd
