// Turns a pass's attention mask into groups of queries, each with its own list of cells in the order of the text.
//
//   the KV cache   | a0 | a1 | b0 | a3 | b1 | a2 | b2 |      requests a and b take whichever cells are free
//   group of a       cells 0 1 5 3                           a mask row for each of its queries
//   group of b       cells 2 4 6
//
// The list is cut into spans wherever the positions pass a multiple of kSpanPositions. A query must see at most one
// cell of each position. Attention adds span after span, so its result does not depend on where the cells lie.
// And it reads only this list, so a request does not pay for the context of another.
//
// With M-RoPE, an image's cells share one position, and differ in row and column. They count as positions of their own,
// past those of any text, in an order that makes a span of each square of 8 by 8.
#pragma once

#include <memory>

#include "compute/jobs.h"

namespace edgespec {

// Where a cell lies in an image, as llama.cpp keeps it. A text's token has its position for both.
struct GridPlace {
    int32_t x, y, token;
};

// What llama.cpp gives for the queries of a pass.
struct Visibility {
    // [query][head][column], half-precision; -infinity hides the column. Mostly one head stands for all.
    Rows<const uint16_t> mask;
    int columns;
    const int32_t* cells;               // the cell of each column; null if they are the same
    const int32_t* positions;           // of each cell in its text; null to take its column for that
    bool is_wide = false;               // whether the mask is of 32-bit floats. It then has one head
    const GridPlace* places = nullptr;  // of each cell, if images share positions
};

// Neighbouring queries that see nearly the same cells.
struct QueryGroup {
    int first_query, queries;
    int columns;  // with kColumnPadding
    int spans, segments, widest_span;
    const int32_t* cells;
    const int32_t *span_starts, *segment_starts;  // see Attention
    const Sight* sights;                          // [query][span]
    // [query][column]. Of a wide mask, or one with several heads, it tells only what all heads hide.
    const uint16_t* mask;
};

// It runs once a pass, and serves every layer that has this mask.
class GroupQueriesJob : public Job {
  public:
    explicit GroupQueriesJob(const Visibility& visibility);
    void run(int item, float* scratch) const override;

    const std::vector<QueryGroup>& groups() const { return groups_; }
    const Visibility& visibility() const { return visibility_; }
    int most_columns() const { return visibility_.columns + kColumnPadding; }  // of a group
    int widest_span() const { return std::min(kSpanPositions * int(visibility_.mask.counts[0]), most_columns()); }
    // Stands for the groups in a schedule, which then puts a barrier between this job and its readers.
    Bytes result() const { return {&groups_, sizeof groups_}; }

  private:
    struct Ranked {
        uint64_t position;
        uint32_t column;
    };

    uint64_t position_of(uint32_t cell) const;
    const uint16_t* mask_of(int query) const;  // valid until the next call
    void add_group(int first_query, int end_query) const;
    Sight sight_of(const uint16_t* mask, int columns) const;

    Visibility visibility_;
    // All memory is taken beforehand, because a job must not throw. Only the part in use is ever touched.
    mutable std::vector<QueryGroup> groups_;
    std::unique_ptr<uint8_t[]> seen_;  // for each column, whether a query of the open group sees it
    std::unique_ptr<Ranked[]> order_;  // the open group's columns
    // These have most_columns() for each query.
    std::unique_ptr<int32_t[]> cells_, span_starts_, segment_starts_;
    std::unique_ptr<Sight[]> sights_;
    std::unique_ptr<uint16_t[]> masks_;
    std::unique_ptr<uint16_t[]> summary_;  // one query's row of a wide mask, or of one with several heads
};

}  // namespace edgespec
