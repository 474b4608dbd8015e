// Writes a tiny model with random weights, from the settings that llama.cpp's test-llama-archs has for it.
//
//   write_model                                     lists each architecture, and its variants: dense, moe or both
//   write_model NAME VARIANT PATH [KEY=NUMBER]...   writes one, with these settings changed. KEY=1,2 is an array
//
// That program's own files will not do: it skips some architectures, and its indexers choose every cell.

// Makes its main() a static function that nothing calls, so that nothing needs llama.cpp's common library.
#define main(...) unused(); static int test_main(__VA_ARGS__)
#include "tests/test-llama-archs.cpp"
#undef main

#include <sstream>

namespace {

constexpr float kDeviation = 0.1f;
constexpr size_t kPoolSize = 300007;  // a prime, so that a matrix's rows do not repeat

bool has(const ggml_tensor* tensor, const char* part) { return std::strstr(tensor->name, part); }

// llama.cpp makes every optional tensor, but this one would select the layers of another architecture.
bool is_left_out(const gguf_context* file, const ggml_tensor* tensor) {
    const std::string architecture = gguf_get_val_str(file, gguf_find_key(file, "general.architecture"));
    return architecture == "rwkv6qwen2" && has(tensor, "time_mix_first");
}

// A real file has these norms as vectors, which are never quantised. llama.cpp reshapes them as it loads.
ggml_tensor as_stored(ggml_tensor tensor) {
    if (!has(&tensor, "ple_norm")) return tensor;
    tensor.nb[1] = tensor.nb[2];
    tensor.ne[0] *= std::exchange(tensor.ne[1], 1);
    return tensor;
}

// With norms near 1 and matrices that keep a vector's length, every layer counts in the logits.
void fill_and_keep(ggml_tensor* tensor, void* file) {
    tensor_data_params params = {0, kDeviation};
    set_tensor_data(tensor, &params);
    const bool is_factor = (has(tensor, "norm") && !has(tensor, ".bias")) || has(tensor, "scale");
    const bool is_matrix = ggml_n_dims(tensor) > 1 && has(tensor, ".weight") && !has(tensor, "token_embd");
    // Gemma does not scale its scores, and random layers at full strength would blow each rounding up.
    const float gain = is_factor && (has(tensor, "attn_q_norm") || has(tensor, "post")) ? 0.25f : 1;
    float* const values = static_cast<float*>(tensor->data);
    for (int64_t i = 0; tensor->type == GGML_TYPE_F32 && i < ggml_nelements(tensor); i++) {
        if (is_factor)
            values[i] = (values[i] + 1) * gain;
        else if (is_matrix)
            values[i] /= kDeviation * std::sqrt(float(tensor->ne[0]));
    }
    gguf_context* const gguf = static_cast<gguf_context*>(file);
    const ggml_tensor stored = as_stored(*tensor);
    if (gguf_find_tensor(gguf, tensor->name) < 0 && !is_left_out(gguf, tensor)) gguf_add_tensor(gguf, &stored);
}

void change(gguf_context* settings, const std::string& architecture, const std::string& assignment) {
    const size_t equals = assignment.find('=');
    const std::string key = architecture + "." + assignment.substr(0, equals);
    std::istringstream text(assignment.substr(equals + 1));
    std::vector<uint32_t> numbers;
    for (std::string number; std::getline(text, number, ',');) numbers.push_back(std::stoul(number));
    if (numbers.size() == 1)
        gguf_set_val_u32(settings, key.c_str(), numbers[0]);
    else
        gguf_set_arr_data(settings, key.c_str(), GGUF_TYPE_UINT32, numbers.data(), numbers.size());
}

void list() {
    for (const llm_arch arch : llama_arch_all()) {
        if (arch == LLM_ARCH_UNKNOWN) continue;
        std::printf("%s%s%s\n", llama_arch_name(arch), moe_mandatory(arch) ? "" : " dense",
                    moe_implemented(arch) ? " moe" : "");
    }
}

}  // namespace

int main(int count, char** arguments) {
    if (count < 4) return list(), 0;
    const auto log_errors = [](ggml_log_level level, const char* text, void*) {
        if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
    };
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    std::mt19937 random(0);
    std::normal_distribution<float> normal(0, kDeviation);
    std::generate_n(std::back_inserter(g_normal_pool), kPoolSize, [&] { return normal(random); });

    const std::string name = arguments[1], variant = arguments[2];
    const gguf_context_ptr settings = get_gguf_ctx(llama_arch_from_string(name), variant == "moe");
    for (int i = 4; i < count; i++) change(settings.get(), name, arguments[i]);
    const gguf_context_ptr file(gguf_init_empty());
    gguf_set_kv(file.get(), settings.get());
    llama_model_params params = llama_model_default_params();
    params.n_gpu_layers = 0;
    params.load_mtp = true;
    params.progress_callback = silent_model_load_progress;
    const llama_model_ptr model(llama_model_init_from_user(settings.get(), fill_and_keep, file.get(), params));
    return model && gguf_write_to_file(file.get(), arguments[3], false) ? 0 : 1;
}
