// Layouts and arrays, and copies to and from NumPy.
#include "bindings/bindings.h"
#include "kernels/movement/movement.h"

namespace kancil {
namespace {

Layout named_layout(const Shape& shape, bool integer, const std::string& name,
                    std::optional<const Device*> device) {
  static const std::map<std::string, Format> formats = {{"plain", Format::plain},
                                                        {"channels_last", Format::channels_last},
                                                        {"blocked8", Format::blocked8},
                                                        {"blocked16", Format::blocked16}};
  if (name != "preferred") return {shape, integer ? Type::s32 : Type::f32, formats.at(name)};
  return {shape, device.value()->compute_type, device.value()->preferred(shape)};
}

// The same order of elements, unless it is that of padded weights.
Layout stored_as(const Layout& layout, Type type) {
  return layout.padded() ? layout.with(type) : Layout::of_runs(layout.shape(), type, layout.runs());
}

// Equal for all the reshapings of a view.
Layout flattened(const Layout& layout) {
  return layout.padded() ? layout : Layout::of_runs({layout.count()}, layout.type(), layout.runs());
}

template <class T>
Array upload(Device& device, const py::array_t<T, py::array::c_style>& source) {
  const Layout layout({source.shape(), source.shape() + source.ndim()}, sizeof(T) == 1 ? Type::s8
                                                                        : std::is_integral_v<T>
                                                                            ? Type::s32
                                                                            : Type::f32);
  const Array array = device.allocate(layout);

  const auto copy = [&](auto&&) { copy_bytes(array.buffer.get(), source.data(), layout.bytes()); };
  // A small copy runs on this thread alone, and so needs no session.
  if (source.size() > kSerialWork / 2)
    compute(device, copy);
  else
    copy(0);
  return array;
}

bool has_bytes(Device& device, const Array& array, const void* other) {
  const auto *a = array.buffer.get(), *b = static_cast<const std::byte*>(other);
  std::atomic<bool> same = true;
  compute(device, [&](Session&) {
    parallel_spans(ceil_div(array.layout.bytes(), 2), [&](int64_t at, int64_t count) {
      if (std::memcmp(a + 2 * at, b + 2 * at,
                      std::min<size_t>(2 * count, array.layout.bytes() - 2 * at)))
        same = false;
    });
  });
  return same;
}

// Whether the array is plain, and has the same bytes.
bool holds(Device& device, const Array array, const py::array& other) {
  return array.layout.plain() && array.layout.bytes() == size_t(other.nbytes()) &&
         (other.flags() & py::array::c_style) && has_bytes(device, array, other.data());
}

bool identical(Device& device, const Array a, const Array b) {
  return a.layout == b.layout && has_bytes(device, a, b.buffer.get());
}

py::array download(Device& device, Array array) {
  const bool integer = array.layout.type() == Type::s32;
  const Layout plain(array.layout.shape(), integer ? Type::s32 : Type::f32);
  if (array.layout != plain)
    array = compute(device, [&](Session& s) { return convert(device, s, array, plain); });
  return py::array(integer ? py::dtype::of<int32_t>() : py::dtype::of<float>(), plain.shape(),
                   array.buffer.get());
}

// Row-major float32 memory that no other Array shares, as a flat NumPy array that can be written.
py::array lend(Device& device, Array& handle) {
  const Layout plain(handle.layout.shape());
  const bool moves = handle.layout != plain || !handle.exclusive();
  const Array array = moves ? arrange(device, handle, plain) : handle;
  return py::array_t<float>(plain.count(), reinterpret_cast<float*>(array.buffer.get()),
                            py::cast(Array(array)));
}

}  // namespace

void bind_arrays(py::module_& module) {
  py::enum_<Type>(module, "Storage")
      .value("float32", Type::f32)
      .value("bfloat16", Type::bf16)
      .value("int32", Type::s32)
      .value("int8", Type::s8)
      .value("uint8", Type::u8);

  py::class_<Layout>(module, "Layout")
      .def(py::init(&named_layout), py::arg("shape"), py::arg("integer") = false,
           py::arg("name") = "plain", py::arg("device") = py::none())
      .def_property_readonly(
          "shape",
          [](const Layout& l) {
            return py::typing::Tuple<py::int_, py::ellipsis>(py::cast(l.shape()));
          })
      .def_property_readonly("bytes", &Layout::bytes)
      .def_property_readonly("name", &Layout::name)
      .def_property_readonly("storage", &Layout::type)
      .def_property_readonly("gaps", &Layout::gaps)
      .def_property_readonly("strides", &Layout::strides)
      .def("with_strides",
           [](const Layout& l, const Shape& s) { return Layout::strided(l.shape(), l.type(), s); })
      .def("settled", settled)
      .def("stored_as", &stored_as)
      .def("flattened", &flattened)
      .def("widened",
           [](const Layout& l) { return l.type() == Type::bf16 ? l.with(Type::f32) : l; })
      .def("__eq__", &Layout::operator==, py::is_operator())
      .def("__hash__", [](const Layout& l) { return std::hash<std::string>()(l.key()); });

  py::class_<Array>(module, "Array")
      .def_property_readonly("layout", [](const Array& array) { return array.layout; })
      .def("share", [](const Array& array) { return array; })
      .def("arrange", [](Array& handle, Device& device, const Layout& layout) {
        return handle.layout == layout ? handle : arrange(device, handle, layout);
      });

  module.def("upload", upload<float>, py::arg(), py::arg().noconvert());
  module.def("upload", upload<int32_t>, py::arg(), py::arg().noconvert());
  module.def("upload", upload<int8_t>, py::arg(), py::arg().noconvert());
  module.def("download", download);
  module.def("lend", lend);
  module.def("holds", holds);
  module.def("identical", identical);
}

}  // namespace kancil
