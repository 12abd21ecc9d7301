#include "kernels/primitive.h"

namespace kancil {

dnnl::primitive_attr primitive_attributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

Primitive::Primitive(Kernel& owner, const char* kind, const dnnl::primitive_desc_base& descriptor,
                     const std::vector<int>& arguments)
    : primitive_(descriptor.get()),
      engine_(descriptor.get_engine()),
      scratchpad_(owner.reserve<std::byte>(descriptor.scratchpad_desc().get_size())) {
  owner.implementation = std::string("onednn:") + kind + ":" + descriptor.impl_info_str();
  for (int id : arguments)
    arguments_.emplace_back(id, descriptor.query_md(dnnl::query::exec_arg_md, id));
  arguments_.emplace_back(DNNL_ARG_SCRATCHPAD, descriptor.scratchpad_desc());
}

bool Primitive::run(const Call& call, std::initializer_list<const void*> pointers) const {
  std::unordered_map<int, dnnl::memory> bound;
  const void* const* next = pointers.begin();
  for (const auto& [id, desc] : arguments_) {
    const void* data = id == DNNL_ARG_SCRATCHPAD ? call.scratch + scratchpad_ : *next++;
    if (!desc.is_zero()) bound.emplace(id, dnnl::memory(desc, engine_, const_cast<void*>(data)));
  }
  const TeamFlush flush;
  const WholeTeam team;
  primitive_.execute(call.stream, bound);
  return team.met_invalid();
}

}  // namespace kancil
