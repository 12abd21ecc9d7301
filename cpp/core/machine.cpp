#include "core/machine.h"

#include <algorithm>
#include <fstream>
#include <oneapi/dnnl/dnnl.hpp>
#include <string>

namespace kancil {
namespace {

// Follows oneDNN, so that ONEDNN_MAX_CPU_ISA caps our loops too.
bool cpu_has(dnnl::cpu_isa wanted) {
  const auto bits = static_cast<unsigned>(wanted);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// Of the first core: CPUID answers for whichever core asks, and a CPU can have two kinds. Block
// sizes are only tested between the bounds, and the lower one serves where Linux does not say.
int64_t cache_bytes(int index, int64_t least_kib, int64_t most_kib) {
  int64_t kib = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index" + std::to_string(index) + "/size") >>
      kib;
  return std::clamp(kib, least_kib, most_kib) << 10;
}

Machine described() {
  using dnnl::cpu_isa;
  using simd::Isa;
  const Isa isa = cpu_has(cpu_isa::avx512_core) ? Isa::avx512
                  : cpu_has(cpu_isa::avx2)      ? Isa::avx2
                                                : Isa::baseline;
  // The Xeons that brought AMX, and float16 with it, have a slow vector instruction for bfloat16.
  // It serves where a hypervisor hides AMX.
  const bool slow_bf16 = __builtin_cpu_is("intel") && cpu_has(cpu_isa::avx512_core_fp16);
  return {.isa = isa,
          .lanes = simd::lanes_of(isa),
          .l1 = cache_bytes(0, 32, 64),
          .l2 = cache_bytes(2, 256, 2048),
          .bf16 = cpu_has(cpu_isa::avx512_core_bf16),
          .amx = cpu_has(cpu_isa::avx512_core_amx),
          .vnni = cpu_has(isa == Isa::avx512 ? cpu_isa::avx512_core_vnni : cpu_isa::avx2_vnni),
          .bf16_speed = slow_bf16 ? 0.5 : 2};
}

}  // namespace

const Machine& machine() {
  static const Machine one = described();
  return one;
}

simd::Isa simd::isa() { return machine().isa; }

}  // namespace kancil
