"""What llama.cpp's architectures can do. Asking one for hidden states that it does not show aborts the process.

llama.cpp has no call that tells, so a test compares these with its source.
"""

# ruff: noqa: SIM905
WITH_LAYER_INPUTS = frozenset(
    """
    bailingmoe3 clover_moe deepseek4 deepseek41 flint gemma4 gpt-oss granite granite_swa granitehybrid granitemoe
    graniteswitch hunyuan-dense hunyuan_vl k2-horizon lfm2 lfm2moe lfm3 llama llama-embed maion-coder mimo2 minicpm
    minimax-01 minimax-m2 minimax-m3 mistral-large4 muse-glimmer muse-spark nanbeige nemotron_h nemotron_h_moe qwen3
    qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen4exp ricursive sensenova_u1 zaya1
    """.split()
)
WITH_LAST_OUTPUT = frozenset(  # of the last layer, as the input of one more
    "deepseek4 mimo2 minimax-m3 mistral-large4 nemotron_h nemotron_h_moe".split()
)
WITH_LAST_STATE = frozenset(  # the state after the last layer
    """
    bailingmoe3 cohere2moe deepseek2 deepseek2-ocr deepseek32 deepseek4 dflash eagle3 gemma4 gemma4-assistant glm-dsa
    glm4moe glm5-next gpt-oss hy_v3 mellum mimo2 mistral4 nemotron_h nemotron_h_moe qwen35 qwen35moe qwen3next
    qwen4exp step35 xing4_0
    """.split()
)
WITH_SEVERAL_MTP_LAYERS = frozenset("hy_v3 mimo2 step35".split())  # the others abort unless they have just one
WITH_MTP = frozenset(
    """
    bailingmoe3 cohere2moe deepseek2 deepseek32 deepseek4 glm-dsa glm4moe glm5-next hy_v3 mellum mimo2 nemotron_h_moe
    qwen35 qwen35moe qwen3next qwen4exp step35 xing4_0
    """.split()
)
# Without these tensors, llama.cpp would load a layer for MTP, and then abort as it builds the layer's graph.
IN_EVERY_MTP_LAYER = "nextn.eh_proj", "nextn.enorm", "nextn.hnorm"
IN_MTP_LAYER = {
    "deepseek2": ("attn_q_a", "attn_k_b", "ffn_gate_inp", "ffn_up_shexp"),
    "xing4_0": ("attn_q_a", "attn_k_b", "ffn_gate_inp"),
    "mimo2": ("attn_qkv", "ffn_gate", "ffn_up", "ffn_down"),
    **dict.fromkeys(("cohere2moe", "deepseek32", "glm-dsa", "glm4moe"), ("ffn_gate_inp",)),
}
# Their layers for MTP keep a hybrid's memory, in which a token cannot belong to several sequences.
WITH_UNFORKABLE_MTP = frozenset("glm5-next qwen4exp".split())
# Their graphs give logits for a pass's first tokens, whichever were asked for.
WITHOUT_CHOICE_OF_OUTPUTS = frozenset(["cogvlm"])
