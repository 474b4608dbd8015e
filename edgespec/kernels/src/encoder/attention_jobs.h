// Attention without a KV cache. A pass may hold several texts, or the windows of an image, which its mask keeps apart:
//
//              keys
//   queries  | a a a . . . . |     Neighbouring queries whose ranges of keys overlap belong to one text.
//            | a a a . . . . |     An item takes one text and one key-value head, so each text costs only its own
//            square. | . . . b b b . | | . . . . b b b |
#pragma once

#include "compute/jobs.h"
#include "encoder/kernels.h"

namespace edgespec {

// Finds the keys that each query sees. It serves every layer that has this mask.
class KeyRangesJob : public Job {
  public:
    // The mask is [query], with a half-precision float for each key.
    KeyRangesJob(Rows<const uint16_t> mask, int keys, int threads);
    void run(int item, float* scratch) const override;

    const Rows<const uint16_t>& mask() const { return mask_; }
    const KeyRange* ranges() const { return ranges_.data(); }
    Bytes result() const { return {ranges_.data(), ranges_.size() * sizeof(KeyRange)}; }

  private:
    Rows<const uint16_t> mask_;
    int keys_;
    mutable std::vector<KeyRange> ranges_;
};

struct Text {
    int first_query, queries, first_key, keys;
};

class FindTextsJob : public Job {
  public:
    // `ranges` is null if all queries see all keys.
    FindTextsJob(const KeyRangesJob* ranges, int queries, int keys);
    void run(int item, float* scratch) const override;

    const KeyRangesJob* ranges() const { return ranges_; }
    int queries() const { return queries_; }
    int keys() const { return keys_; }
    const std::vector<Text>& texts() const { return texts_; }
    Bytes result() const { return {&texts_, sizeof texts_}; }

  private:
    const KeyRangesJob* ranges_;
    int queries_, keys_;
    mutable std::vector<Text> texts_;  // reserved beforehand, because a job must not throw
};

struct EncoderLayer {
    FloatRows keys, values;  // of the first head
    size_t key_head_stride, value_head_stride;
    int kv_heads;
    Rows<const float> queries;  // [query][head]
    Rows<float> out;            // [head][query]
    float scale, softcap, max_bias;
    const float* sinks;  // one for each head, or null
};

class TextAttentionJob : public Job {
  public:
    TextAttentionJob(const Isa& isa, const EncoderLayer& layer, const FindTextsJob& texts, int threads);
    void run(int item, float* scratch) const override;
    int items_in_this_pass() const override { return int(texts_.texts().size()) * layer_.kv_heads * parts_; }
    size_t scratch_floats() const override;

  private:
    const Isa& isa_;
    EncoderLayer layer_;
    const FindTextsJob& texts_;
    int parts_;  // into which a long text's queries are cut, if the heads are too few for the threads
};

}  // namespace edgespec
