// One layer's attention, cut into items.
#pragma once

#include "compute/arena.h"
#include "compute/query_groups.h"

namespace edgespec {

// ALiBi's factor on the mask, for one of `heads`. It is 1 without a bias.
float alibi_slope(float max_bias, int head, int heads);

struct AttentionLayer {
    CacheView keys, values;  // without keys, each query is a row of weights; see Attention
    float scale, softcap;
    Rows<const float> queries;  // [query][head]
    Rows<float> out;            // [head][query]
    const float* sinks;         // one for each head, or null
    int kv_heads;
    float max_bias = 0;  // of ALiBi
};

// An item takes all of a group's queries for whole key-value heads where it can, so that it reads each cell once.
// A few queries with a long text are limited by memory, which is fastest in long runs. So their items take a range of
// the text for all heads, and the last to finish joins the tallies.
class AttentionJob : public Job {
  public:
    // Jobs that share `tallies` must not run at the same time.
    AttentionJob(const Isa& isa, const AttentionLayer& layer, const GroupQueriesJob& grouping, Arena<float>& tallies,
                 int threads);
    void run(int item, float* scratch) const override;
    int items_in_this_pass() const override;
    size_t scratch_floats() const override;

  private:
    // How one group of queries is cut.
    struct Split {
        int rows_per_head;   // of a key-value head: queries * the heads that share it
        int parts;           // of each head's rows
        int heads_per_item;  // 1 where a head has several parts
        int ranges;          // of segments
        int items;
        size_t tally_floats;  // for each set of rows; 0 if there is one range
        size_t end;           // of the tallies of this group and those before it
    };
    Split split(const QueryGroup& group, size_t first_tally) const;
    size_t kernel_floats() const;
    // `room` is for a copy, if each head has a mask of its own.
    const uint16_t* mask_of(const QueryGroup& group, int query, int head, uint16_t* room) const;

    const Isa& isa_;
    AttentionLayer layer_;
    const GroupQueriesJob& grouping_;
    int sharing_;  // heads for each key-value head
    int threads_;
    const Arena<float>& tallies_;
    size_t tally_room_ = 0;
    std::unique_ptr<std::atomic<int>[]> finished_;  // ranges, for each set of rows, from its group's first row on
};

}  // namespace edgespec
