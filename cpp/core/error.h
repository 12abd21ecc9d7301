// Errors, as the exception types that the bindings turn into Python's.
#pragma once

#include <new>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kancil {

// Becomes MemoryError.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// No kernel computes this combination of fused ops. Becomes NotImplementedError.
class Unsupported : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Throws the parts as one message. The default type becomes ValueError.
template <class Error = std::invalid_argument, class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

}  // namespace kancil
