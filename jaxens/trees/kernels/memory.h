// Working memory that is not cleared before use.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <vector>

namespace jaxens {

template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size) : items_(new T[size]), size_(size) {}

  // Room for `size` items. Growing drops the contents.
  T* reserve(size_t size) {
    if (size > size_) *this = Buffer(size);
    return data();
  }
  T* data() const { return items_.get(); }
  T& operator[](size_t index) const { return items_[index]; }

 private:
  std::unique_ptr<T[]> items_;
  size_t size_ = 0;
};

// Many small objects that all die together.
class Arena {
 public:
  template <class T>
  T* make(size_t count = 1) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    const size_t n_bytes = (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    if (n_bytes > n_free_) {
      n_free_ = std::max(n_bytes, kBlockBytes);
      next_ = blocks_.emplace_back(n_free_).data();
    }
    T* items = reinterpret_cast<T*>(next_);
    std::uninitialized_value_construct_n(items, count);
    next_ += n_bytes;
    n_free_ -= n_bytes;
    return items;
  }

 private:
  static constexpr size_t kAlignment = 8;
  static constexpr size_t kBlockBytes = size_t{1} << 15;
  std::vector<Buffer<std::byte>> blocks_;
  std::byte* next_ = nullptr;
  size_t n_free_ = 0;
};

}  // namespace jaxens
