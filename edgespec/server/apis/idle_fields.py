"""The fields that a request may have although edgespec does nothing with them."""

WITHOUT_EFFECT = frozenset({
    # Billing, caches and records, at OpenAI and Anthropic.
    "user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "inference_geo", "speed",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control", "context_management",
    "parallel_tool_calls",
    # How llama-server goes about its work, and what it reports on the way.
    "id_slot", "slot_id", "n_cache_reuse", "n_keep", "n_discard", "backend_sampling", "verbose",
    "timings_per_token", "return_progress", "sse_ping_interval", "t_max_prompt_ms",
    # Ollama's. A prompt is never cut to fit, so num_ctx could not change a reply.
    "keep_alive", "num_ctx", "num_keep", "num_batch", "num_thread", "num_gpu", "main_gpu", "use_mmap", "numa",
    # These only tune a sampler that must be off.
    "dynatemp_exponent", "mirostat_tau", "mirostat_eta", "adaptive_decay",
})  # fmt: skip
# What is not supported may still be sent with a value that asks for nothing.
IDLE: dict[str, tuple[object, ...]] = {
    **{"best_of": (1,), "echo": (False,), "suffix": ("",), "modalities": (["text"],), "verbosity": ("medium",)},
    **{"tools": ([],), "functions": ([],), "tool_choice": ("none", "auto"), "function_call": ("none", "auto")},
    **{"background": (False,), "truncation": ("disabled",), "top_logprobs": (0,), "mcp_servers": ([],)},
    **{"mirostat": (0,), "dynatemp_range": (0,), "adaptive_target": (-1,), "min_keep": (0, 1), "top_a": (0,)},
    **{"n_probs": (0,), "post_sampling_probs": (False,), "return_tokens": (False,), "response_fields": ([],)},
    **{"lora": ([],), "grammar_lazy": (False,), "grammar_triggers": ([],), "preserved_tokens": ([],)},
    **{"reasoning_control": (False,), "reasoning_budget_message": ("",), "image_data": ([],), "images": ([],)},
    **{"raw": (False,)},
    **{"penalize_newline": (True,), "penalize_nl": (True,), "repetition_penalty": (1,), "tfs_z": (1,)},
}


def is_idle(name: str, value: object) -> bool:
    """How llama-server speculates never changes what edgespec writes."""
    is_without_effect = name in WITHOUT_EFFECT or name.partition(".")[0] == "speculative"
    return value is None or is_without_effect or value in IDLE.get(name, ())
