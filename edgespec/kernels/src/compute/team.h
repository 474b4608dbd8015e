// How the threads of one pass wait for each other and share work.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace edgespec {

class Team {
  public:
    explicit Team(int capacity) : shares_(capacity) {}

    int capacity() const { return int(shares_.size()); }

    // The items that a thread starts with: a contiguous run, so that it streams through memory.
    static int first_item(int items, int thread, int threads) {
        return int((int64_t(items) * thread + threads - 1) / threads);
    }

    // Returns once all threads have called it. Calls idle() while it waits; that returns false when it has nothing to
    // do.
    template <class Idle>
    void barrier(int threads, Idle idle) {
        const unsigned generation = generation_.load(std::memory_order_relaxed);
        if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == threads) {
            arrived_.store(0, std::memory_order_relaxed);
            generation_.store(generation + 1, std::memory_order_release);
            return;
        }
        for (int spins = 0; generation_.load(std::memory_order_acquire) == generation;) {
            if (idle()) continue;
            // The thread that we wait for may need this core.
            if (++spins > kSpinsBeforeYield)
                std::this_thread::yield();
            else
                pause();
        }
    }

    // Calls run(item) once for each item, over all threads. A thread works through its own run from
    // the front, then takes from the back of the others', so fast cores do more than slow ones.
    // `step` tells neighbouring calls apart, since no barrier need separate them.
    template <class Run>
    void share(uint16_t step, int items, int thread, int threads, Run run) {
        const int begin = first_item(items, thread, threads), end = first_item(items, thread + 1, threads);
        if (items <= threads) {
            if (begin < end) run(begin);
            return;
        }
        shares_[thread].range.store(uint64_t(step) << 48 | uint64_t(end) << 24 | begin, std::memory_order_relaxed);
        for (int offset = 0; offset < threads; offset++) {
            Share& share = shares_[(thread + offset) % threads];
            for (int item; (item = share.take(step, offset == 0)) >= 0;) run(item);
        }
    }

    static constexpr int kMaxItems = (1 << 24) - 1;

  private:
    static constexpr int kSpinsBeforeYield = 1000;

    struct alignas(128) Share {
        std::atomic<uint64_t> range{0};  // | step: 16 bits | end: 24 | begin: 24 |

        int take(uint16_t step, bool front) {
            for (uint64_t seen = range.load(std::memory_order_relaxed);;) {
                const int begin = seen & kMaxItems, end = seen >> 24 & kMaxItems;
                if (seen >> 48 != step || begin == end) return -1;
                const uint64_t left = front ? seen + 1 : seen - (1 << 24);
                if (range.compare_exchange_weak(seen, left, std::memory_order_relaxed)) return front ? begin : end - 1;
            }
        }
    };

    static void pause() {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#else
        asm volatile("yield");
#endif
    }

    alignas(128) std::atomic<int> arrived_{0};
    std::atomic<unsigned> generation_{0};
    alignas(128) std::vector<Share> shares_;
};

}  // namespace edgespec
