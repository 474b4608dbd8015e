// Products with a mixture of experts. Each token chooses a few experts, and a pass reads each chosen expert once.
//
//   ids       token 0: | 5 | 2 |   token 1: | 2 | 7 |       each cell is a choice, numbered from 0
//   routes    expert 2: choices 1 2   expert 5: choice 0   expert 7: choice 3
//
// A choice has one row of output. Its arithmetic is that of a plain product, whatever else goes to its expert.
#pragma once

#include "compute/jobs.h"

namespace edgespec {

// The choices that go to one expert. Those that name no expert get zeros, and have the expert kNoExpert.
struct Route {
    int expert;
    const int32_t* choices;
    int count;
};
constexpr int kNoExpert = -1;

// Sorts a pass's choices by expert. It runs once for all products that have these ids.
class RouteJob : public Job {
  public:
    // `ids` is [token][used].
    RouteJob(Rows<const int32_t> ids, int used, int experts);
    void run(int item, float* scratch) const override;

    const std::vector<Route>& routes() const { return routes_; }
    int64_t tokens() const { return ids_.size(); }
    int64_t most_routes() const { return std::min(choices_.size(), ends_.size()); }
    // The row that a choice reads, of an input that has `rows` in all: one for each token, or one for each choice.
    int64_t input_row(int choice, int64_t rows) const { return rows == tokens() ? choice / used_ : choice; }
    // Stands for the routes in a schedule, which then puts a barrier between this job and its readers.
    Bytes result() const { return {&routes_, sizeof routes_}; }

  private:
    Rows<const int32_t> ids_;
    int used_;
    // All memory is taken beforehand, because a job must not throw.
    mutable std::vector<int32_t> choices_, ends_;
    mutable std::vector<Route> routes_;
};

// Packed experts. The products have the same shape, and their outputs are [choice][row].
// An item is a run of one expert's tiles. Items are counted through the products, and in each through the routes.
class ExpertsJob : public Job {
  public:
    // `routed_before` says that an earlier job has these routes too, so that they are known while this one waits.
    ExpertsJob(const Isa& isa, std::vector<Product> products, const RouteJob& routing, bool routed_before, int threads);
    void run(int item, float* scratch) const override;
    int items_in_this_pass() const override { return int(products_.size() * routing_.routes().size() * parts_); }
    size_t scratch_floats() const override;
    bool has_weights() const override { return true; }
    Weights first_weights(int thread, int threads) const override;

  private:
    // One product's matrix for one route.
    struct Expert {
        const Product& product;
        const Route& route;
        int64_t first_tile;

        Tile tile(int index) const { return product.matrix.tile(first_tile + index); }
    };
    Expert expert_at(int index) const;

    const Isa& isa_;
    std::vector<Product> products_;
    const RouteJob& routing_;
    bool routed_before_;
    int tiles_, tiles_per_item_, parts_;  // of one expert
    int tiles_ahead_;                     // that are prefetched
};

// Multiplies each row by one number, as a router's weights do. ggml's code for that is not vectorised.
// If there are fewer factors than rows, they repeat.
class ScaleRowsJob : public Job {
  public:
    ScaleRowsJob(Rows<const float> input, Rows<const float> factors, Rows<float> out, int64_t columns, int threads);
    void run(int item, float* scratch) const override;

  private:
    Rows<const float> input_, factors_;
    Rows<float> out_;
    int64_t columns_;
};

}  // namespace edgespec
