#include "compute/schedule.h"

#include <algorithm>

namespace edgespec {
namespace {

// Keeps memory busy at a barrier, by fetching the weights that this thread will need next.
class EarlyFetch {
  public:
    void aim(const Job* job, int thread, int threads) {
        if (job == job_) return;
        job_ = job;
        weights_ = job ? job->first_weights(thread, threads) : Weights();
        fetched_ = 0;
    }

    bool fetch_some() {
        if (fetched_ + 256 > std::min(weights_.bytes, kEarlyBytes / 2)) return false;
        for (int line = 0; line < 4; line++, fetched_ += 64) {
            __builtin_prefetch(weights_.start.unit + fetched_, 0, 2);
            __builtin_prefetch(weights_.start.next + fetched_, 0, 2);
        }
        return true;
    }

  private:
    const Job* job_ = nullptr;
    Weights weights_;
    size_t fetched_ = 0;
};

}  // namespace

void Regions::add(const Bytes& region) {
    if (count_ < kCapacity) {
        regions_[count_++] = region;
    } else {  // claiming too much costs a barrier at worst
        Bytes& last = regions_[kCapacity - 1];
        last.begin = std::min(last.begin, region.begin);
        last.end = std::max(last.end, region.end);
    }
}

bool Regions::overlaps(const Regions& other) const {
    for (int i = 0; i < count_; i++) {
        for (int j = 0; j < other.count_; j++) {
            if (regions_[i].overlaps(other.regions_[j])) return true;
        }
    }
    return false;
}

bool Access::conflicts(const Access& other) const {
    return writes.overlaps(other.writes) || writes.overlaps(other.reads) || reads.overlaps(other.writes);
}

void Schedule::add(std::unique_ptr<Job> job, const Access& access) {
    bool needs_barrier = false;
    const Step* step = steps_.data() + (steps_.size() - since_barrier_.size());
    for (const Access& earlier : since_barrier_) {
        const bool same_thread = (step++)->job->items == 1 && job->items == 1;  // a single item goes to thread 0
        needs_barrier |= !same_thread && access.conflicts(earlier);
    }
    if (needs_barrier) since_barrier_.clear();
    since_barrier_.push_back(access);
    scratch_floats_ = std::max(scratch_floats_, job->scratch_floats());
    steps_.push_back({std::move(job), needs_barrier});

    const Job* added = steps_.back().job.get();
    if (!added->has_weights()) return;
    for (auto last = steps_.rbegin(); last != steps_.rend() && !last->next_with_weights; ++last)
        last->next_with_weights = added;
}

void Schedule::run(Team& team, int thread, int threads, float* scratch) const {
    EarlyFetch early;
    uint16_t number = 0;
    for (const Step& step : steps_) {
        if (step.after_barrier) {
            early.aim(step.next_with_weights, thread, threads);
            team.barrier(threads, [&] { return early.fetch_some(); });
        }
        const int items = step.job->items_in_this_pass();
        team.share(number++, items, thread, threads, [&](int item) { step.job->run(item, scratch); });
    }
}

}  // namespace edgespec
