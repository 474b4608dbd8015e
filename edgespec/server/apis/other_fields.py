"""The fields that clients send because other servers have them."""

# Other names for a field. They count on the routes that have that field.
SPELLINGS = {
    name: field
    for field, names in {
        "repeat_penalty": ("repetition_penalty", "rep_pen"),
        "repeat_last_n": ("repetition_penalty_range", "rep_pen_range", "repetition_context_size"),
        "typical_p": ("typical",),
        "min_tokens": ("min_new_tokens",),
        "ignore_eos": ("ban_eos_token",),
        "seed": ("random_seed", "sampler_seed"),
        "stop": ("stop_sequences", "stopping_strings"),
        "json_schema": ("guided_json",),
        "grammar": ("guided_grammar", "grammar_string"),
        "chat_template_kwargs": ("chat_template_args", "template_vars"),
        "thinking_budget_tokens": ("thinking_budget", "thinking_token_budget", "reasoning_budget"),
        "content": ("prompt",),
        "add_special": ("add_special_tokens",),
    }.items()
    for name in names
}
WITHOUT_EFFECT = frozenset({
    # Billing, caches and records, at OpenAI, Anthropic and DeepSeek.
    "user", "user_id", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "inference_geo",
    "speed", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "diagnostics",
    "user_profile_id", "workspace_id", "billing_policy", "server_timeout_minutes", "parallel_tool_calls",
    # It counts only the calls of tools that a provider runs.
    "max_tool_calls",
    # How llama-server goes about its work, and what it reports on the way.
    "id_slot", "slot_id", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling", "verbose",
    "timings_per_token", "return_progress", "sse_ping_interval", "t_max_prompt_ms",
    # Ollama's and OpenRouter's. The router reads keep_alive and num_ctx. Only Ollama's routes cut a prompt to fit.
    "keep_alive", "num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "use_mmap", "use_mlock",
    "numa", "low_vram", "transforms",
    # Which model or machine serves a request, and when: OpenRouter's, vLLM's and LM Studio's.
    "provider", "models", "route", "trace", "priority", "request_id", "guided_decoding_backend", "ttl", "draft_model",
    # Where a request belongs, for Open WebUI and others that keep the chats.
    "id", "chat_id", "session_id", "conversation_id", "message_id", "parent_id",
    # How a stream is cut into events.
    "stream_delta_chunk_size", "tool_stream",
    # These only tune a sampler that must be off.
    "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay", "early_stopping",
})  # fmt: skip
# What is not supported may still be sent with a value that asks for nothing.
IDLE_VALUES: list[tuple[tuple[object, ...], tuple[str, ...]]] = [
    ((0,), ("top_logprobs", "n_probs", "mirostat", "dynatemp_range", "top_a", "no_repeat_ngram_size")),
    ((1,), ("best_of", "tfs_z", "tfs", "repetition_penalty", "rep_pen", "length_penalty", "num_beams")),
    ((0, 1), ("min_keep",)),
    ((-1,), ("adaptive_target",)),
    ((False,), ("echo", "background", "raw", "post_sampling_probs", "return_tokens", "return_token_ids")),
    ((False,), ("grammar_lazy", "reasoning_control", "use_beam_search", "include_stop_str_in_output")),
    ((False,), ("safe_prompt", "enable_search")),
    ((True,), ("penalize_newline", "penalize_nl", "skip_special_tokens", "spaces_between_special_tokens")),
    ((True,), ("do_sample", "stream_reasoning")),
    (("",), ("suffix", "reasoning_budget_message")),
    (([],), ("tools", "functions", "mcp_servers", "response_fields", "lora", "grammar_triggers", "bad_words")),
    (([],), ("preserved_tokens", "image_data", "images", "plugins", "documents", "files", "tool_ids")),
    (([], {}, {"edits": []}), ("context_management",)),
    (("none", "auto"), ("tool_choice", "function_call")),
    ((None,), ("thread",)),
    (({"type": "disabled"},), ("resumption",)),
    (("medium",), ("verbosity",)),
    (("disabled",), ("truncation",)),
    ((["text"],), ("modalities",)),
]
IDLE = {name: values for values, names in IDLE_VALUES for name in names}


def is_idle(name: str, value: object) -> bool:
    """How llama-server speculates never changes what edgespec writes."""
    is_without_effect = name in WITHOUT_EFFECT or name.partition(".")[0] == "speculative"
    return value is None or is_without_effect or value in IDLE.get(name, ())
