// The arrays, settings and threads of one call from XLA.
//
// Under `vmap` every array has the same number of extra leading axes, each as long as the batch or of length 1.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace jaxens {

namespace ffi = xla::ffi;

inline void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

// One batch member's part of an array.
class Array {
 public:
  Array(const ffi::AnyBuffer& buffer, const std::vector<int64_t>& member)
      : type_(buffer.element_type()), data_(static_cast<char*>(buffer.untyped_data())) {
    const auto dimensions = buffer.dimensions();
    require(dimensions.size() >= member.size(), "an array has too few axes");
    shape_.assign(dimensions.begin() + member.size(), dimensions.end());
    int64_t index = 0;
    for (size_t axis = 0; axis < member.size(); ++axis) {
      require(dimensions[axis] == 1 || member[axis] < dimensions[axis], "batch sizes differ");
      index = index * dimensions[axis] + (dimensions[axis] == 1 ? 0 : member[axis]);
    }
    for (const int64_t length : shape_) size_ *= length;
    data_ += index * size_ * item_bytes();
  }

  int32_t item_bytes() const { return static_cast<int32_t>(ffi::ByteWidth(type_)); }

  int32_t length(size_t axis) const {
    require(axis < shape_.size() && shape_[axis] < (int64_t{1} << 31) - (1 << 20), "an axis is absent or too long");
    return static_cast<int32_t>(shape_[axis]);
  }

  template <class T>
  T* as(std::initializer_list<int64_t> shape) const {
    require(sizeof(T) == static_cast<size_t>(item_bytes()), "an array has the wrong type");
    return static_cast<T*>(untyped(shape));
  }

  // An empty array stands for an absent one, and gives null.
  template <class T>
  T* optional(std::initializer_list<int64_t> shape) const {
    return size_ == 0 ? nullptr : as<T>(shape);
  }

  void* untyped(std::initializer_list<int64_t> shape) const {
    require(std::equal(shape.begin(), shape.end(), shape_.begin(), shape_.end()), "an array has the wrong shape");
    return data_;
  }

 private:
  ffi::DataType type_;
  char* data_;
  std::vector<int64_t> shape_;
  int64_t size_ = 1;
};

// One batch member's call. Arrays are taken in their order.
class Call {
 public:
  Call(const ffi::RemainingArgs& inputs, const ffi::RemainingRets& outputs, const ffi::Dictionary& settings,
       std::vector<int64_t> member, Threads threads)
      : inputs_(inputs), outputs_(outputs), settings_(settings), member_(std::move(member)), threads_(threads) {}

  Array input() { return {value_of(inputs_.get<ffi::AnyBuffer>(n_inputs_++)), member_}; }
  Array output() { return {*value_of(outputs_.get<ffi::AnyBuffer>(n_outputs_++)), member_}; }
  int32_t setting(std::string_view name) const { return value_of(settings_.get<int32_t>(name)); }
  Threads threads() const { return threads_; }

  template <class T>
  static T value_of(const ffi::ErrorOr<T>& found) {
    if (!found.has_value()) throw std::invalid_argument(found.error().message());
    return found.value();
  }

 private:
  const ffi::RemainingArgs& inputs_;
  const ffi::RemainingRets& outputs_;
  const ffi::Dictionary& settings_;
  std::vector<int64_t> member_;
  Threads threads_;
  size_t n_inputs_ = 0;
  size_t n_outputs_ = 0;
};

// XLA's threads, divided among the kernels that are running, such as the chunks of a forest.
class XlaPool : public Pool {
 public:
  explicit XlaPool(ffi::ThreadPool& pool) : pool_(pool) { n_running().fetch_add(1, std::memory_order_relaxed); }
  XlaPool(const XlaPool&) = delete;
  XlaPool& operator=(const XlaPool&) = delete;
  ~XlaPool() override { n_running().fetch_sub(1, std::memory_order_relaxed); }

  void schedule(std::function<void()> job) override { pool_.Schedule(std::move(job)); }

  int share() const {
    return std::max(static_cast<int>(pool_.num_threads()) / n_running().load(std::memory_order_relaxed), 1);
  }

 private:
  static std::atomic<int>& n_running() {
    static std::atomic<int> count{0};
    return count;
  }

  ffi::ThreadPool& pool_;
};

// Runs `kernel` for each batch member. Threads go to the members first, and those left over work within them.
// The first output must have one axis of its own.
template <void (*kKernel)(Call&)>
ffi::Error run_batch(ffi::ThreadPool xla_pool, ffi::RemainingArgs inputs, ffi::RemainingRets outputs,
                     ffi::Dictionary settings) {
  try {
    const auto first_shape = Call::value_of(outputs.get<ffi::AnyBuffer>(0))->dimensions();
    require(first_shape.size() > 0, "the first output needs an axis");
    const std::vector<int64_t> batch_shape(first_shape.begin(), first_shape.end() - 1);
    int64_t n_members = 1;
    for (const int64_t length : batch_shape) n_members *= length;
    require(n_members < int64_t{1} << 31, "the batch is too large");
    if (n_members == 0) return ffi::Error::Success();

    XlaPool pool(xla_pool);
    const int32_t n_forced = Call::value_of(settings.get<int32_t>("n_threads"));
    const int n_threads = n_forced > 0 ? n_forced : pool.share();
    Team team({&pool, static_cast<int>(std::min<int64_t>(n_threads, n_members))});
    team.for_each(static_cast<int32_t>(n_members), [&](int64_t number, int) {
      std::vector<int64_t> member(batch_shape.size());
      for (size_t axis = member.size(); axis-- > 0; number /= batch_shape[axis])
        member[axis] = number % batch_shape[axis];
      Call call(inputs, outputs, settings, std::move(member), {&pool, n_threads / team.size(), n_forced > 0});
      kKernel(call);
    });
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "a jaxens kernel ran out of memory"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string("a jaxens kernel refused its input: ") + error.what());
  }
}

}  // namespace jaxens
