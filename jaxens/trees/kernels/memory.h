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

// Many small objects, of which the newest die first.
class Arena {
 public:
  struct Mark {
    size_t n_blocks = 0;
    size_t n_free = 0;
  };

  template <class T>
  T* make(size_t count = 1) {
    static_assert(std::is_trivially_destructible_v<T> && alignof(T) <= kAlignment);
    const size_t n_bytes = (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    if (n_bytes > top_.n_free) {
      if (top_.n_blocks == blocks_.size()) blocks_.emplace_back();
      top_ = {top_.n_blocks + 1, std::max(n_bytes, kBlockBytes)};
      blocks_[top_.n_blocks - 1].reserve(top_.n_free);
    }
    top_.n_free -= n_bytes;
    T* items = reinterpret_cast<T*>(blocks_[top_.n_blocks - 1].data() + top_.n_free);
    for (size_t index = 0; index < count; ++index) new (items + index) T;
    return items;
  }

  Mark mark() const { return top_; }
  // Frees all that was made since the mark.
  void rewind(Mark mark) { top_ = mark; }

 private:
  static constexpr size_t kAlignment = 8;
  static constexpr size_t kBlockBytes = size_t{1} << 15;
  std::vector<Buffer<std::byte>> blocks_;
  Mark top_;
};

}  // namespace jaxens
