"""Writes tiny embedding models and rerankers with random weights, and runs them on llama.cpp alone."""

import string
from contextlib import ExitStack

import gguf
import llama_cpp
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from tiny_families import DENSE, HEAD_NORMS, HEAD_SIZES, WIDTH, attention, gemma_layer, with_biases
from tiny_models import TOKENS, add_settings, add_tensor, add_vocabulary, finish

from edgespec.llama.files.model_file import load_model

MEAN, CLS, LAST, RANK = 1, 2, 3, 4
PIECES = [*string.ascii_lowercase, *(f"▁{letter}" for letter in string.ascii_lowercase + ".,?")]
WORDPIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PIECES]
RERANK_TEMPLATE = "<|im_start|>judge\nquery: {query}\ndocument: {document}<|im_end|>\n<|im_start|>answer\n"
USUAL = {"block_count": 2, "embedding_length": WIDTH, "feed_forward_length": 512, "attention.head_count": 4}
DECODER = HEAD_SIZES | {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
ENCODER = {"attention.causal": False, "attention.layer_norm_epsilon": 1e-12}
BERT_LAYER = with_biases(attention(kv_heads=4) | {"ffn_up.weight": (512, WIDTH), "ffn_down.weight": (WIDTH, 512)})
BERT_LAYER |= {f"{name}_output_norm.{part}": (WIDTH,) for name in ("attn", "layer") for part in ("weight", "bias")}
BERT_OUTER = {"token_types.weight": (2, WIDTH), "token_embd_norm.weight": (WIDTH,), "token_embd_norm.bias": (WIDTH,)}
BERT_HEAD = with_biases({"cls.weight": (WIDTH, WIDTH), "cls.output.weight": (1, WIDTH)})
LAST_NORM = {"output_norm.weight": (WIDTH,)}
MODERN_LAYER = {"attn_qkv.weight": (3 * WIDTH, WIDTH), "attn_output.weight": (WIDTH, WIDTH)}
MODERN_LAYER |= {"ffn_up.weight": (1024, WIDTH), "ffn_down.weight": (WIDTH, 512)}
MODERN_LAYER |= {"attn_norm.weight": (WIDTH,), "ffn_norm.weight": (WIDTH,)}
WINDOWS = {"attention.sliding_window": 24, "attention.sliding_window_pattern": 2}
# The architecture, a layer's tensors, the other tensors, and the settings.
FAMILIES = {
    "bert": ("bert", BERT_LAYER, BERT_OUTER, ENCODER | {"pooling_type": MEAN, "attention.head_count": 8}),
    "qwen3": ("qwen3", DENSE | HEAD_NORMS, LAST_NORM, DECODER | {"pooling_type": LAST}),
    "gemma": (
        "gemma-embedding",
        gemma_layer(WIDTH, 64, 2, 512),
        LAST_NORM | {"dense_2.weight": (512, WIDTH), "dense_3.weight": (WIDTH, 512)},
        DECODER | WINDOWS | {"pooling_type": MEAN, "dense_2_feat_out": 512, "dense_3_feat_in": 512},
    ),
    "bert-reranker": ("bert", BERT_LAYER, BERT_OUTER | BERT_HEAD, ENCODER),
    "qwen3-reranker": (
        "qwen3",
        DENSE | HEAD_NORMS,
        LAST_NORM | {"cls.output.weight": (2, WIDTH)},
        DECODER | {"pooling_type": RANK, "classifier.output_labels": ["yes", "no"]},
    ),
    "modern-reranker": (
        "modern-bert",
        MODERN_LAYER,
        LAST_NORM | BERT_HEAD | {"token_embd_norm.weight": (WIDTH,), "cls.norm.weight": (WIDTH,), "cls.bias": None},
        ENCODER | WINDOWS,
    ),
}


def write_embedder(path, family="bert", *, context=512, kind=Kind.Q8_0, settings=None, tensors=None, padding=0):
    """`settings` and `tensors` change the family's. One that is None is left out."""
    architecture, layer, outer, own = FAMILIES[family]
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    settings = USUAL | {"context_length": context} | own | (settings or {})
    add_settings(writer, architecture, {key: value for key, value in settings.items() if value is not None})
    tokens = WORDPIECES if "bert" in architecture else [*TOKENS, *(f"[PAD{index}]" for index in range(padding))]
    if "bert" in architecture:
        add_wordpieces(writer)
    else:
        add_vocabulary(writer, tokens, add_bos=family == "gemma")
        writer.add_add_eos_token(family != "qwen3-reranker")
    if family == "qwen3-reranker":
        writer.add_chat_template([{"name": "rerank", "template": RERANK_TEMPLATE}])
    shapes = {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"position_embd.weight": (context, WIDTH)} if architecture == "bert" else {}
    shapes |= {"token_embd.weight": (len(tokens), WIDTH)} | outer | (tensors or {})
    for name, shape in shapes.items():
        if shape:
            add_tensor(writer, rng, name, shape, Kind.F32 if name.startswith(("position", "token_types")) else kind)
    finish(writer)
    return path


def add_wordpieces(writer):
    writer.add_tokenizer_model("bert")
    writer.add_token_list(WORDPIECES)
    writer.add_token_types([TokenType.NORMAL if token in PIECES else TokenType.CONTROL for token in WORDPIECES])
    writer.add_token_type_count(2)
    writer.add_pad_token_id(0)
    writer.add_unk_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_sep_token_id(3)
    writer.add_mask_token_id(4)


def llama_outputs(path, text, count, pooling=-1):
    """llama.cpp's own tokens, kernels, pooling and classifier, in one pass."""
    with ExitStack() as stack:
        model = load_model(path, llama_cpp.llama_model_default_params())
        stack.callback(llama_cpp.llama_model_free, model)
        data, tokens = text.encode(), (llama_cpp.llama_token * 2048)()
        size = llama_cpp.llama_tokenize(llama_cpp.llama_model_get_vocab(model), data, len(data), tokens, 2048, 1, 1)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = max(256, size)
        params.embeddings, params.pooling_type, params.n_threads, params.n_threads_batch = True, pooling, 1, 1
        context = llama_cpp.llama_init_from_model(model, params)
        stack.callback(llama_cpp.llama_free, context)
        assert llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, size)) == 0
        return np.array(llama_cpp.llama_get_embeddings_seq(context, 0)[:count])


def random_texts(count, longest=60, seed=0):
    """Each letter is a token."""
    rng, letters = np.random.default_rng(seed), list(string.ascii_lowercase + "    ")
    return ["a" + "".join(rng.choice(letters, size)) for size in rng.integers(1, longest, count)]
