// A ggml graph, translated. Each run of nodes that we have jobs for becomes one custom node that runs a
// Schedule on ggml's threads; every other node stays as it is.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <tuple>

#include "compute/arena.h"
#include "compute/experts.h"
#include "compute/query_groups.h"
#include "encoder/attention_jobs.h"
#include "ggml/plugin.h"
#include "compute/schedule.h"

namespace edgespec {

class Program {
  public:
    explicit Program(Attachment& attachment);

    // Makes neighbours of the products that share an input, so that they can run as one job.
    void reorder(abi::Graph& graph) const;

    // The graph to give to ggml in place of `graph`. It is valid until the next call. None if it cannot be run.
    std::optional<abi::Graph> translate(const abi::Graph& graph);

  private:
    struct Segment {
        Program* program;
        Schedule schedule;
        abi::Tensor node;
    };

    // The input that an encoder's last product rounded or quantised, for as long as both forms are unchanged.
    struct Prepared {
        const abi::Tensor* input = nullptr;
        int format = -1;
        Regions memory;
    };

    void rebuild(const abi::Graph& graph);
    void begin_segment();
    void add(std::unique_ptr<Job> job, const Access& access);
    // These are in program_attention.cpp. The first says whether nodes[index] was one of its kinds.
    bool add_attention_node(const std::vector<abi::Tensor*>& nodes, size_t index);
    void add_attention(const abi::Tensor* node);
    void add_value_product(const abi::Tensor* node);
    bool add_cell_choice(const abi::Tensor* node);
    const GroupQueriesJob& grouping_of(const abi::Tensor* mask, const abi::Tensor* cells, int64_t slice,
                                       int64_t queries, const abi::Tensor* keys);
    // These are in program_encoder.cpp. The second returns how many of the nodes from `index` on it has added.
    void reserve_for_encoder(const std::vector<abi::Tensor*>& nodes);
    size_t add_encoder_nodes(const std::vector<abi::Tensor*>& nodes, size_t index);
    size_t add_row_steps(const std::vector<abi::Tensor*>& nodes, size_t index);
    void add_rounded_product(const abi::Tensor* node);
    void add_packing_product(const abi::Tensor* node);
    void prepare(const abi::Tensor* input, int format, Bytes out, std::unique_ptr<Job> job);
    void add_text_attention(const abi::Tensor* node);
    const FindTextsJob& texts_of(const abi::Tensor* node, int64_t slice);
    void add_products(const std::vector<abi::Tensor*>& nodes);
    void add_float_product(const abi::Tensor* node);
    const RouteJob& routing_of(const abi::Tensor* node);
    static void run_segment(abi::Tensor* node, int thread, int threads, void* segment);

    Attachment& attachment_;
    Team team_;
    std::vector<Arena<float>> scratch_;  // one for each thread
    Arena<Activation> activations_;
    Arena<float> tallies_;  // of attention
    Arena<uint32_t> rounded_tokens_;

    uint64_t uid_ = 0;
    std::deque<Segment> segments_;
    std::vector<abi::Tensor*> nodes_;
    // By mask, list of cells and slice.
    std::map<std::tuple<const abi::Tensor*, const abi::Tensor*, int64_t>, const GroupQueriesJob*> groupings_;
    std::map<std::pair<const abi::Tensor*, int64_t>, const RouteJob*> routings_;   // by ids and number of experts
    std::map<std::pair<const abi::Tensor*, int64_t>, const FindTextsJob*> texts_;  // by mask and slice
    Prepared prepared_;
};

}  // namespace edgespec
