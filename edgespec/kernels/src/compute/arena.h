#pragma once

#include <cstdint>
#include <memory>

namespace edgespec {

// Memory that only grows, and is not touched before it is used.
template <class T>
class Arena {
  public:
    T* reserve(size_t count) {
        const size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
        if (lines > lines_) {
            memory_.reset(new Line[lines]);
            lines_ = lines;
        }
        return data();
    }
    T* data() const { return reinterpret_cast<T*>(memory_.get()); }

  private:
    struct alignas(128) Line {
        uint8_t bytes[128];
    };
    std::unique_ptr<Line[]> memory_;
    size_t lines_ = 0;
};

}  // namespace edgespec
