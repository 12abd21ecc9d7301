#include "core/device.h"

#include <omp.h>

#include <cstdlib>

#include "core/seats.h"

namespace kancil {
namespace {

// Making these for each op would cost more than a small kernel.
const dnnl::engine& cpu_engine() {
  static const auto* const engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

const dnnl::stream& thread_stream() {
  thread_local const dnnl::stream stream(cpu_engine());
  return stream;
}

// Asks oneDNN how it would lay out a typical training convolution.
Format native_format(const dnnl::engine& engine, Type type) {
  const auto any = dnnl::memory::format_tag::any;
  const Shape shape = {8, 64, 28, 28};
  const Desc data(shape, type, any), weights({64, 64, 3, 3}, type, any);
  const dnnl::convolution_forward::primitive_desc probe(engine, dnnl::prop_kind::forward_training,
                                                        dnnl::algorithm::convolution_direct, data,
                                                        weights, data, {1, 1}, {1, 1}, {1, 1});
  const Format format = Layout(shape, probe.dst_desc()).format().value_or(Format::plain);
  return format == Format::plain ? Format::channels_last : format;
}

int number_in(const char* variable) {
  const char* text = std::getenv(variable);
  return text ? std::atoi(text) : 0;
}

}  // namespace

Device::Device(int threads, bool bf16, bool onednn_only, size_t cache_capacity)
    : threads(omp_get_max_active_levels() ? std::min(threads, omp_get_thread_limit()) : 1),
      compute_type(bf16 ? Type::bf16 : Type::f32),
      onednn_only(onednn_only),
      forced_winograd(number_in("KANCIL_FORCE_WINOGRAD")),
      engine(cpu_engine()),
      pool(std::make_shared<Pool>()),
      cache(cache_capacity),
      native_(native_format(engine, compute_type)) {
  // A second cache under ours would keep evicted primitives alive.
  dnnl::set_primitive_cache_capacity(0);
}

Format Device::preferred(const Shape& shape) const {
  if (shape.size() < 3 || shape[1] == 1) return Format::plain;
  return shape[1] < 8 ? Format::channels_last : native_;
}

Session::Session(const Device& device)
    : stream(thread_stream()),
      outer_threads_(omp_get_max_threads()),
      outer_dynamic_(omp_get_dynamic()) {
  omp_set_num_threads(device.threads);
  omp_set_dynamic(0);
  seat_team();
}

Session::~Session() {
  omp_set_num_threads(outer_threads_);
  omp_set_dynamic(outer_dynamic_);
}

}  // namespace kancil
