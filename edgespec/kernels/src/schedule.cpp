#include "schedule.h"

#include <algorithm>

namespace edgespec {
namespace {

constexpr ptrdiff_t kEarlyBytes = 192 << 10;  // fetched while waiting; leaves room in a 256 KB cache

bool any_overlap(const std::vector<Bytes>& some, const std::vector<Bytes>& others) {
    for (const Bytes& one : some) {
        for (const Bytes& other : others) {
            if (one.overlaps(other)) return true;
        }
    }
    return false;
}

// Keeps memory busy at a barrier, by fetching the weights that this thread will need next.
class EarlyFetch {
  public:
    void aim(const Job* job, int thread, int threads) {
        if (job == job_) return;
        job_ = job;
        left_ = job ? job->weights_from(Team::first_item(job->items, thread, threads)) : Bytes();
        left_.end = left_.begin + std::min(left_.end - left_.begin, kEarlyBytes);
    }

    bool fetch_some() {
        if (left_.end - left_.begin < 512) return false;
        for (int line = 0; line < 8; line++, left_.begin += 64) __builtin_prefetch(left_.begin, 0, 2);
        return true;
    }

  private:
    const Job* job_ = nullptr;
    Bytes left_;
};

}  // namespace

bool Access::conflicts(const Access& other) const {
    return any_overlap(writes, other.writes) || any_overlap(writes, other.reads) || any_overlap(reads, other.writes);
}

void Schedule::add(std::unique_ptr<Job> job, Access access) {
    bool needs_barrier = false;
    for (auto step = steps_.rbegin(); step != steps_.rend() && !needs_barrier; ++step) {
        const bool same_thread = job->items == 1 && step->job->items == 1;  // a single item goes to thread 0
        needs_barrier = !same_thread && access.conflicts(step->access);
        if (step->after_barrier) break;
    }
    scratch_floats_ = std::max(scratch_floats_, job->scratch_floats());
    steps_.push_back({std::move(job), std::move(access), needs_barrier});

    const Job* added = steps_.back().job.get();
    if (!added->weights_from(0).begin) return;
    for (auto step = steps_.rbegin(); step != steps_.rend() && !step->next_with_weights; ++step) step->next_with_weights = added;
}

void Schedule::run(Team& team, int thread, int threads, float* scratch) const {
    EarlyFetch early;
    uint16_t number = 0;
    for (const Step& step : steps_) {
        if (step.after_barrier) {
            early.aim(step.next_with_weights, thread, threads);
            team.barrier(threads, [&] { return early.fetch_some(); });
        }
        team.share(number++, step.job->items, thread, threads, [&](int item) { step.job->run(item, scratch); });
    }
}

}  // namespace edgespec
