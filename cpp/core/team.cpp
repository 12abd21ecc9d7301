#include "core/team.h"

#include <dlfcn.h>
#include <link.h>
#include <omp.h>
#include <oneapi/dnnl/dnnl.h>
#include <sched.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <map>
#include <span>
#include <string_view>
#include <vector>

// What GCC compiles OpenMP's pragmas to. Old versions start and end a region in two calls.
extern "C" {
void GOMP_parallel(void (*)(void*), void*, unsigned threads, unsigned flags);
void GOMP_parallel_start(void (*)(void*), void*, unsigned threads);
void GOMP_parallel_end();
void GOMP_barrier();
}

namespace kancil {
namespace {

thread_local WholeTeam* led = nullptr;     // on the thread that calls oneDNN
thread_local WholeTeam* joined = nullptr;  // on each thread that runs a region's body

bool invalid_flag() { return _mm_getcsr() & _MM_EXCEPT_INVALID; }

void clear_invalid_flag() {
  if (invalid_flag()) _mm_setcsr(_mm_getcsr() & ~_MM_EXCEPT_INVALID);
}

// Points oneDNN's own table of imports at these functions, and returns the names that it had.
std::vector<std::string_view> redirect(const std::map<std::string_view, void*>& functions) {
  Dl_info file;
  link_map* library;
  if (!dladdr1(reinterpret_cast<void*>(dnnl_version), &file, reinterpret_cast<void**>(&library),
               RTLD_DL_LINKMAP))
    return {};
  std::map<Elf64_Sxword, uintptr_t> tags;
  for (const Elf64_Dyn* entry = library->l_ld; entry->d_tag != DT_NULL; ++entry)
    tags[entry->d_tag] = entry->d_un.d_val;
  const auto* header = static_cast<const Elf64_Ehdr*>(file.dli_fbase);
  const std::span segments(
      reinterpret_cast<const Elf64_Phdr*>(static_cast<char*>(file.dli_fbase) + header->e_phoff),
      header->e_phnum);
  const auto protect = [&](int access) {
    const auto fixed = std::ranges::find(segments, PT_GNU_RELRO, &Elf64_Phdr::p_type);
    if (fixed == segments.end()) return true;
    const uintptr_t start = library->l_addr + fixed->p_vaddr;
    const uintptr_t begin = start & ~4095ul, end = (start + fixed->p_memsz) & ~4095ul;
    return mprotect(reinterpret_cast<void*>(begin), end - begin, access) == 0;
  };
  if (!protect(PROT_READ | PROT_WRITE)) return {};
  std::vector<std::string_view> found;
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(tags[DT_SYMTAB]);
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}})
    for (const Elf64_Rela& slot : std::span(reinterpret_cast<const Elf64_Rela*>(tags[table]),
                                            tags[bytes] / sizeof(Elf64_Rela))) {
      const auto type = ELF64_R_TYPE(slot.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      const uintptr_t name = tags[DT_STRTAB] + symbols[ELF64_R_SYM(slot.r_info)].st_name;
      const auto function = functions.find(reinterpret_cast<const char*>(name));
      if (function == functions.end()) continue;
      *reinterpret_cast<void**>(library->l_addr + slot.r_offset) = function->second;
      found.push_back(function->first);
    }
  protect(PROT_READ);
  return found;
}

}  // namespace

// Outside a WholeTeam, and in nested regions, each does what the function that it replaces does.
struct Redirected {
  static bool inside() { return joined && omp_get_level() == joined->level_; }

  static void member(void* pointer) {
    WholeTeam& team = *static_cast<WholeTeam*>(pointer);
    if (omp_get_thread_num() >= team.size_) return;
    if (omp_get_thread_num() > 0) clear_invalid_flag();
    joined = &team;
    team.body_(team.data_);
    joined = nullptr;
    if (invalid_flag()) team.invalid_ = true;
  }

  // Returns the number of threads to wake.
  static unsigned plan(void (*body)(void*), void* data, unsigned threads) {
    led->body_ = body, led->data_ = data, led->arrivals_ = 0;
    led->size_ = threads ? threads : omp_get_max_threads();
    led->level_ = omp_get_level() + 1;
    return std::max(led->size_, omp_get_max_threads());
  }

  static void parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
    if (!led || joined) return GOMP_parallel(body, data, threads, flags);
    GOMP_parallel(member, led, plan(body, data, threads), flags);
  }

  static void start(void (*body)(void*), void* data, unsigned threads) {
    if (!led || joined) return GOMP_parallel_start(body, data, threads);
    GOMP_parallel_start(member, led, plan(body, data, threads));
    joined = led;
  }

  static void end() {
    if (inside()) joined = nullptr;
    GOMP_parallel_end();
  }

  static int threads() { return inside() ? joined->size_ : omp_get_num_threads(); }

  static void barrier() {
    if (!inside() || joined->size_ == omp_get_num_threads()) return GOMP_barrier();
    const long round = joined->arrivals_++ / joined->size_;
    while (joined->arrivals_ / joined->size_ == round) sched_yield();
  }
};

namespace {

const bool kRedirected = std::ranges::any_of(
    redirect({{"GOMP_parallel", reinterpret_cast<void*>(Redirected::parallel)},
              {"GOMP_parallel_start", reinterpret_cast<void*>(Redirected::start)},
              {"GOMP_parallel_end", reinterpret_cast<void*>(Redirected::end)},
              {"GOMP_barrier", reinterpret_cast<void*>(Redirected::barrier)},
              {"omp_get_num_threads", reinterpret_cast<void*>(Redirected::threads)}}),
    [](std::string_view name) { return name.starts_with("GOMP_parallel"); });

}  // namespace

WholeTeam::WholeTeam() {
  led = this;
  clear_invalid_flag();
}

WholeTeam::~WholeTeam() { led = nullptr; }

bool WholeTeam::available() { return kRedirected; }

bool WholeTeam::met_invalid() const { return invalid_ || invalid_flag(); }

}  // namespace kancil
