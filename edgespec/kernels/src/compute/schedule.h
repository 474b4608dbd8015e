// A list of jobs that a team of threads runs in order, with a barrier only where memory demands one.
#pragma once

#include <memory>

#include "compute/jobs.h"
#include "compute/team.h"

namespace edgespec {

// A few stretches of memory. It allocates nothing, because a graph is translated whenever a pass changes its width.
class Regions {
  public:
    Regions(std::initializer_list<Bytes> regions = {}) {
        for (const Bytes& region : regions) add(region);
    }
    void add(const Bytes& region);
    bool overlaps(const Regions& other) const;

  private:
    static constexpr int kCapacity = 6;
    Bytes regions_[kCapacity];
    int count_ = 0;
};

// The memory that a job touches. ggml reuses the memory of dead tensors, so addresses decide, not the graph's edges.
struct Access {
    Regions reads, writes;

    bool conflicts(const Access& other) const;
};

class Schedule {
  public:
    void add(std::unique_ptr<Job> job, const Access& access);
    size_t scratch_floats() const { return scratch_floats_; }

    // Every thread calls this once. It does not end with a barrier.
    void run(Team& team, int thread, int threads, float* scratch) const;

  private:
    struct Step {
        std::unique_ptr<Job> job;
        bool after_barrier;
        const Job* next_with_weights = nullptr;  // this step's job, or a later one
    };

    std::vector<Step> steps_;
    std::vector<Access> since_barrier_;  // of the last steps
    size_t scratch_floats_ = 0;
};

}  // namespace edgespec
