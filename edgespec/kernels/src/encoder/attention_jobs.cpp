#include "encoder/attention_jobs.h"

#include <cmath>
#include <cstring>

#include "compute/attention_job.h"

namespace edgespec {
namespace {

constexpr int kItemsPerThread = 3;
constexpr int kFewestQueries = 2 * kBlockQueries;  // for which it pays to round a head's keys and values once more

KeyRange range_of(const uint16_t* mask, int keys) {
    const auto hides_four = [&](int first) {
        uint64_t four;
        std::memcpy(&four, mask + first, sizeof four);
        return four == kHiddenHalf * 0x0001000100010001u;
    };
    int begin = 0, end = keys;
    while (begin + 4 <= end && hides_four(begin)) begin += 4;
    while (begin < end && mask[begin] == kHiddenHalf) begin++;
    while (begin + 4 <= end && hides_four(end - 4)) end -= 4;
    while (begin < end && mask[end - 1] == kHiddenHalf) end--;
    uint16_t any_bias = 0;
    for (int key = begin; key < end; key++) any_bias |= mask[key];
    return {begin, end, begin < end && !any_bias};
}

}  // namespace

KeyRangesJob::KeyRangesJob(Rows<const uint16_t> mask, int keys, int threads)
    : mask_(mask), keys_(keys), ranges_(mask.counts[0]) {
    items = threads;
}

void KeyRangesJob::run(int item, float*) const {
    for (size_t query = ranges_.size() * item / items; query < ranges_.size() * (item + 1) / items; query++)
        ranges_[query] = range_of(mask_.at(query, 0, 0), keys_);
}

FindTextsJob::FindTextsJob(const KeyRangesJob* ranges, int queries, int keys)
    : ranges_(ranges), queries_(queries), keys_(keys) {
    texts_.reserve(queries);
}

void FindTextsJob::run(int, float*) const {
    texts_.clear();
    if (!ranges_) return texts_.push_back({0, queries_, 0, keys_});
    for (int query = 0; query < queries_; query++) {
        const auto [begin, end, is_plain] = ranges_->ranges()[query];
        Text* const last = texts_.empty() ? nullptr : &texts_.back();
        if (!last || begin >= last->first_key + last->keys || end <= last->first_key) {
            texts_.push_back({query, 1, begin, end - begin});
            continue;
        }
        const int first_key = std::min(begin, last->first_key), end_key = std::max(end, last->first_key + last->keys);
        *last = {last->first_query, last->queries + 1, first_key, end_key - first_key};
    }
}

TextAttentionJob::TextAttentionJob(const Isa& isa, const EncoderLayer& layer, const FindTextsJob& texts, int threads)
    : isa_(isa), layer_(layer), texts_(texts) {
    const int64_t wanted = threads == 1 ? 1 : divide_up(kItemsPerThread * threads, layer.kv_heads);
    parts_ = int(std::min(wanted, divide_up(layer.queries.counts[0], kFewestQueries)));
    items = threads;
}

size_t TextAttentionJob::scratch_floats() const {
    return text_head_floats(texts_.keys(), layer_.keys.size + layer_.values.size, isa_.encoder->term_depth);
}

void TextAttentionJob::run(int item, float* scratch) const {
    const Text& text = texts_.texts()[item / parts_ / layer_.kv_heads];
    const int kv_head = item / parts_ % layer_.kv_heads, part = item % parts_;
    const int parts = int(std::min<int64_t>(parts_, divide_up(text.queries, kFewestQueries)));
    if (part >= parts) return;
    const int blocks = int(divide_up(text.queries, kBlockQueries));
    const int first = text.first_query + blocks * part / parts * kBlockQueries;
    const int end = text.first_query + std::min(text.queries, blocks * (part + 1) / parts * kBlockQueries);

    TextHead head = {layer_.keys, layer_.values, text.first_key, text.keys, layer_.scale, layer_.softcap};
    head.keys.data += kv_head * layer_.key_head_stride + text.first_key * head.keys.stride;
    head.values.data += kv_head * layer_.value_head_stride + text.first_key * head.values.stride;
    isa_.encoder->round_head(head, scratch);

    const KeyRangesJob* const ranges = texts_.ranges();
    const int heads = int(layer_.queries.counts[1]), sharing = heads / layer_.kv_heads;
    for (int index = kv_head * sharing; index < (kv_head + 1) * sharing; index++) {
        const uint8_t* const rows = reinterpret_cast<const uint8_t*>(layer_.queries.at(first, index, 0));
        const HeadQueries queries = {
            {Type::F32, rows, layer_.queries.strides[0], head.keys.size},
            end - first,
            ranges ? ranges->ranges() + first : nullptr,
            ranges ? reinterpret_cast<const uint8_t*>(ranges->mask().at(first, 0, 0)) : nullptr,
            ranges ? ranges->mask().strides[0] : 0,
            alibi_slope(layer_.max_bias, index, heads),
            layer_.sinks ? layer_.sinks[index] : -INFINITY,
            layer_.out.at(index, first, 0),
            layer_.out.strides[1] / sizeof(float),
        };
        isa_.encoder->attend(head, queries, scratch);
    }
}

}  // namespace edgespec
