// A list of jobs that a team of threads runs in order, with a barrier only where memory demands one.
#pragma once

#include <memory>

#include "jobs.h"
#include "team.h"

namespace edgespec {

// The memory that a job touches. ggml reuses the memory of dead tensors, so addresses decide, not the graph's edges.
struct Access {
    std::vector<Bytes> reads, writes;

    bool conflicts(const Access& other) const;
};

class Schedule {
  public:
    void add(std::unique_ptr<Job> job, Access access);
    bool empty() const { return steps_.empty(); }
    size_t scratch_floats() const { return scratch_floats_; }

    // Every thread calls this once. It does not end with a barrier.
    void run(Team& team, int thread, int threads, float* scratch) const;

  private:
    struct Step {
        std::unique_ptr<Job> job;
        Access access;
        bool after_barrier;
        const Job* next_with_weights = nullptr;  // this step's job, or a later one
    };

    std::vector<Step> steps_;
    size_t scratch_floats_ = 0;
};

}  // namespace edgespec
