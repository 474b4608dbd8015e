// Compiles only if ggml_abi.h agrees with the real headers, and then checks the order of the virtual methods.
// clang-format off
#include "ggml/ggml_abi.h"

#include <cstdio>
#include <cstring>

#include "ggml-impl.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache-msa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "traits.h"

namespace ours = edgespec::abi;

#define SAME_VALUE(a, b) static_assert(int(a) == int(b), #b)
#define SAME_SIZE(Ours, Theirs) static_assert(sizeof(ours::Ours) == sizeof(Theirs), "the size of " #Theirs)
#define FIELD_AT(Ours, field, Theirs, their_field)                                                       \
    static_assert(offsetof(ours::Ours, field) == offsetof(Theirs, their_field) &&                        \
                      sizeof(ours::Ours::field) == sizeof(static_cast<Theirs*>(nullptr)->their_field),   \
                  #Theirs "." #their_field)
#define FIELD(Ours, Theirs, field) FIELD_AT(Ours, field, Theirs, field)
#define METHOD(Ours, Theirs, field) FIELD_AT(Ours, field, Theirs, iface.field)
#define OP(Ours, THEIRS) SAME_VALUE(ours::Op::Ours, GGML_OP_##THEIRS)
#define TYPE(name) SAME_VALUE(edgespec::Type::name, GGML_TYPE_##name)

TYPE(F32); TYPE(F16); TYPE(Q4_0); TYPE(Q4_1); TYPE(Q5_0); TYPE(Q5_1); TYPE(Q8_0);
TYPE(Q4_K); TYPE(Q5_K); TYPE(Q6_K); TYPE(IQ4_NL); TYPE(IQ4_XS);
TYPE(Q2_K); TYPE(Q3_K); TYPE(I32); TYPE(BF16); TYPE(MXFP4); TYPE(NVFP4); TYPE(F8_E4M3);
TYPE(IQ1_S); TYPE(IQ1_M); TYPE(IQ2_XXS); TYPE(IQ2_XS); TYPE(IQ2_S); TYPE(IQ3_XXS); TYPE(IQ3_S);
TYPE(TQ1_0); TYPE(TQ2_0); TYPE(Q1_0); TYPE(Q2_0);

OP(None, NONE); OP(Add, ADD); OP(Mul, MUL); OP(Norm, NORM); OP(RmsNorm, RMS_NORM); OP(MulMat, MUL_MAT);
OP(MulMatId, MUL_MAT_ID); OP(Scale, SCALE); OP(Reshape, RESHAPE); OP(View, VIEW); OP(Permute, PERMUTE);
OP(Transpose, TRANSPOSE); OP(GetRows, GET_ROWS); OP(SetRows, SET_ROWS); OP(SoftMax, SOFT_MAX); OP(Rope, ROPE);
OP(FlashAttention, FLASH_ATTN_EXT); OP(Unary, UNARY); OP(Custom, CUSTOM); OP(Glu, GLU);
OP(Dup, DUP); OP(AddId, ADD_ID); OP(Sub, SUB); OP(Div, DIV); OP(Sqr, SQR); OP(Sqrt, SQRT); OP(SumRows, SUM_ROWS);
OP(Mean, MEAN); OP(Repeat, REPEAT); OP(Concat, CONCAT); OP(L2Norm, L2_NORM); OP(Cpy, CPY); OP(Cont, CONT);
OP(Clamp, CLAMP); OP(Pad, PAD); OP(Argsort, ARGSORT); OP(TopK, TOP_K); OP(Fill, FILL);
OP(Log, LOG); OP(Pool1D, POOL_1D); OP(Pool2D, POOL_2D); OP(Arange, ARANGE); OP(TopKMask, TOP_K_MASK);
OP(Indexer, LIGHTNING_INDEXER); OP(MixStreams, DSV4_HC_COMB); OP(JoinStreams, DSV4_HC_PRE);
OP(SplitStreams, DSV4_HC_POST); OP(Argmax, ARGMAX); OP(RopeBack, ROPE_BACK);

SAME_VALUE(ours::Unary::Gelu, GGML_UNARY_OP_GELU); SAME_VALUE(ours::Glu::Gelu, GGML_GLU_OP_GEGLU);
SAME_VALUE(ours::Unary::GeluErf, GGML_UNARY_OP_GELU_ERF); SAME_VALUE(ours::Glu::GeluErf, GGML_GLU_OP_GEGLU_ERF);
SAME_VALUE(ours::Unary::GeluQuick, GGML_UNARY_OP_GELU_QUICK); SAME_VALUE(ours::Glu::GeluQuick, GGML_GLU_OP_GEGLU_QUICK);
SAME_VALUE(ours::kComputeFlag, GGML_TENSOR_FLAG_COMPUTE);
SAME_VALUE(ours::kHadamardHint, GGML_HINT_SRC0_IS_HADAMARD);
SAME_VALUE(ours::kAllThreads, GGML_N_TASKS_MAX);
SAME_VALUE(ours::kFailed, GGML_STATUS_FAILED);
SAME_VALUE(ours::kOutOfMemory, GGML_STATUS_ALLOC_FAILED);

SAME_SIZE(Tensor, ggml_tensor);
FIELD(Tensor, ggml_tensor, type); FIELD(Tensor, ggml_tensor, buffer); FIELD(Tensor, ggml_tensor, ne);
FIELD(Tensor, ggml_tensor, nb); FIELD(Tensor, ggml_tensor, op); FIELD(Tensor, ggml_tensor, op_params);
FIELD(Tensor, ggml_tensor, flags); FIELD(Tensor, ggml_tensor, src); FIELD(Tensor, ggml_tensor, view_src);
FIELD(Tensor, ggml_tensor, data); FIELD(Tensor, ggml_tensor, name);

SAME_SIZE(Graph, ggml_cgraph);
FIELD(Graph, ggml_cgraph, n_nodes); FIELD(Graph, ggml_cgraph, nodes); FIELD(Graph, ggml_cgraph, uid);

SAME_SIZE(CustomParams, ggml_custom_op_params);
FIELD(CustomParams, ggml_custom_op_params, fun); FIELD(CustomParams, ggml_custom_op_params, n_tasks);
FIELD(CustomParams, ggml_custom_op_params, userdata);

SAME_SIZE(ComputeParams, ggml_compute_params);
FIELD(ComputeParams, ggml_compute_params, ith); FIELD(ComputeParams, ggml_compute_params, nth);
FIELD(ComputeParams, ggml_compute_params, wsize); FIELD(ComputeParams, ggml_compute_params, wdata);
FIELD(ComputeParams, ggml_compute_params, use_ref);

FIELD_AT(TypeTraits, block_size, ggml_type_traits, blck_size); FIELD(TypeTraits, ggml_type_traits, to_float);
FIELD_AT(TypeTraits, block_bytes, ggml_type_traits, type_size);

METHOD(Registry, ggml_backend_reg, get_proc_address);
METHOD(Device, ggml_backend_device, init_backend);

SAME_SIZE(Backend, ggml_backend);
METHOD(Backend, ggml_backend, free); METHOD(Backend, ggml_backend, graph_compute);
METHOD(Backend, ggml_backend, graph_optimize);

METHOD(Buffer, ggml_backend_buffer, get_base); METHOD(Buffer, ggml_backend_buffer, set_tensor);
METHOD(Buffer, ggml_backend_buffer, get_tensor); METHOD(Buffer, ggml_backend_buffer, cpy_tensor);
METHOD(Buffer, ggml_backend_buffer, clear);
FIELD(Buffer, ggml_backend_buffer, buft); FIELD(Buffer, ggml_backend_buffer, size);

SAME_SIZE(BufferType, ggml_backend_buffer_type);
METHOD(BufferType, ggml_backend_buffer_type, get_name); METHOD(BufferType, ggml_backend_buffer_type, alloc_buffer);
METHOD(BufferType, ggml_backend_buffer_type, get_alignment); METHOD(BufferType, ggml_backend_buffer_type, get_alloc_size);
FIELD(BufferType, ggml_backend_buffer_type, device); FIELD(BufferType, ggml_backend_buffer_type, context);

#define RETURNS(Result, call) static_assert(std::is_same_v<Result, decltype(call)>)
FIELD(Cells, llama_kv_cells, pos);
FIELD(Cells, llama_kv_cells, ext);
RETURNS(std::vector<llama_kv_cell_ext>, llama_kv_cells::ext);
static_assert(offsetof(edgespec::GridPlace, x) == offsetof(llama_kv_cell_ext, x) &&
              offsetof(edgespec::GridPlace, y) == offsetof(llama_kv_cell_ext, y) &&
              sizeof(edgespec::GridPlace) == sizeof(llama_kv_cell_ext));
RETURNS(std::vector<int32_t>, llama_kv_cells::pos);
RETURNS(std::vector<uint32_t>, std::declval<llama_kv_cache>().get_layer_ids());
RETURNS(ggml_tensor*, std::declval<llama_kv_cache>().get_k_storage(0));
RETURNS(const llama_kv_cells&, std::declval<llama_kv_cache>().get_cells(0));
RETURNS(llama_kv_cache*, std::declval<llama_kv_cache_iswa>().get_base());
RETURNS(llama_kv_cache*, std::declval<llama_kv_cache_iswa>().get_swa());
RETURNS(llama_kv_cache*, std::declval<llama_kv_cache_dsa>().get_mla());
RETURNS(llama_kv_cache*, std::declval<llama_kv_cache_dsa>().get_lid());
RETURNS(llama_kv_cache_dsa*, std::declval<llama_kv_cache_dsa_iswa>().get_dsa());
RETURNS(llama_kv_cache*, std::declval<llama_kv_cache_dsa_iswa>().get_swa());
RETURNS(llama_kv_cache*, std::declval<llama_kv_cache_msa>().get_base());

OP(SsmConv, SSM_CONV); OP(SsmScan, SSM_SCAN); OP(DeltaNet, GATED_DELTA_NET);
OP(Rwkv6, RWKV_WKV6); OP(GatedLinear, GATED_LINEAR_ATTN); OP(Rwkv7, RWKV_WKV7);
SAME_VALUE(ours::kMemoryIsReady, LLAMA_MEMORY_STATUS_SUCCESS);
FIELD(Tensor, ggml_tensor, extra); FIELD(Tensor, ggml_tensor, view_offs);

SAME_SIZE(Ubatch, llama_ubatch);
FIELD_AT(Ubatch, has_equal_sequences, llama_ubatch, b_equal_seqs); FIELD_AT(Ubatch, tokens, llama_ubatch, n_tokens);
FIELD_AT(Ubatch, sequence_tokens, llama_ubatch, n_seq_tokens); FIELD_AT(Ubatch, sequences, llama_ubatch, n_seqs);
FIELD(Ubatch, llama_ubatch, data);
RETURNS(llama_ubatch, std::declval<llama_batch_allocr>().split_simple(0));

FIELD_AT(RecurrentMemory, convolutions, llama_memory_recurrent, r_l);
FIELD_AT(RecurrentMemory, matrices, llama_memory_recurrent, s_l);
SAME_SIZE(RecurrentContext, llama_memory_recurrent_context);
FIELD_AT(RecurrentContext, memory, llama_memory_recurrent_context, mem);
FIELD(RecurrentContext, llama_memory_recurrent_context, is_full);

FIELD_AT(PlainCache, sequences, llama_kv_cache, n_seq_max);

#define HYBRID(Theirs)                                                                                   \
    FIELD_AT(HybridMemory, attention, Theirs, mem_attn); FIELD_AT(HybridMemory, recurrent, Theirs, mem_recr); \
    FIELD_AT(HybridContext, attention, Theirs##_context, ctx_attn);                                      \
    FIELD_AT(HybridContext, recurrent, Theirs##_context, ctx_recr)
HYBRID(llama_memory_hybrid);
HYBRID(llama_memory_hybrid_iswa);

// A pointer to a virtual method holds its place in the class's table.
template <class Ours, class Theirs>
void check_place(Ours ours, Theirs theirs, const char* name) {
    if (std::memcmp(&ours, &theirs, sizeof ours) != 0) std::printf("%s has moved\n", name);
}
#define MEMORY(name) check_place(&ours::Memory::name, &llama_memory_i::name, #name)
#define CONTEXT(name) check_place(&ours::MemoryContext::name, &llama_memory_context_i::name, #name)

// These compile only while the classes have no further pure method.
struct WholeContext : llama_memory_context_i {
    bool next(); bool apply(); const llama_ubatch& get_ubatch() const; llama_memory_status get_status() const;
};
struct WholeMemory : llama_memory_i {
    llama_memory_context_ptr init_batch(llama_batch_allocr&, uint32_t, bool), init_full(), init_update(llama_context*, bool);
    bool get_can_shift() const, seq_rm(int, int, int);
    void clear(bool), seq_cp(int, int, int, int), seq_keep(int), seq_add(int, int, int, int), seq_div(int, int, int, int);
    int seq_pos_min(int) const, seq_pos_max(int) const;
    std::map<ggml_backend_buffer_type_t, size_t> memory_breakdown() const;
    void state_write(llama_io_write_i&, int, uint32_t) const, state_read(llama_io_read_i&, int, uint32_t);
};
static_assert(!std::is_abstract_v<WholeContext> && !std::is_abstract_v<WholeMemory>);

struct Probe : ours::ExtraBufferType {
    const char* called = "nothing";
    bool supports_op(ours::Device*, const ours::Tensor*) override { return called = "supports_op"; }
    void* get_tensor_traits(const ours::Tensor*) override { return called = "get_tensor_traits", nullptr; }
};

int main() {
    MEMORY(init_batch); MEMORY(init_full); MEMORY(init_update); MEMORY(get_can_shift); MEMORY(clear); MEMORY(seq_rm);
    MEMORY(seq_cp); MEMORY(seq_keep); MEMORY(seq_add); MEMORY(seq_div); MEMORY(seq_pos_min); MEMORY(seq_pos_max);
    MEMORY(memory_breakdown); MEMORY(state_write); MEMORY(state_read);
    CONTEXT(next); CONTEXT(apply); CONTEXT(get_ubatch); CONTEXT(get_status);
    Probe probe;
    auto* theirs = reinterpret_cast<ggml::cpu::extra_buffer_type*>(&probe);
    theirs->supports_op(nullptr, nullptr);
    std::puts(probe.called);
    theirs->get_tensor_traits(nullptr);
    std::puts(probe.called);
}
