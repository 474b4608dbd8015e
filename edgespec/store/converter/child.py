"""python child.py CONVERTER ARGUMENT...: runs the converter in that folder, and never a model's own code.

It imports nothing of edgespec, because the converter needs its own version of the gguf package.
"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from typing import Any


def distrust_remote_code() -> None:
    """For some architectures the converter tells Transformers to run the tokenizer code that a model names."""
    from transformers import AutoTokenizer

    load = AutoTokenizer.from_pretrained

    def load_without_code(*arguments: object, **options: object) -> Any:  # noqa: ANN401 - any of its tokenizers
        return load(*arguments, **options | {"trust_remote_code": False})

    AutoTokenizer.from_pretrained = load_without_code


def add_settings(settings: dict[str, int | bool]) -> None:
    """To the file, under its architecture's prefix. The converter's own option takes only general ones."""
    base = importlib.import_module("conversion.base").TextModel
    prepare = base.prepare_metadata

    def prepare_more(model: Any, vocab_only: bool) -> None:  # noqa: ANN401 - the converter's classes have no types
        prepare(model, vocab_only)
        writer = model.gguf_writer
        for key, value in settings.items():
            if f"{writer.arch}.{key}" not in writer.kv_data[0]:
                (writer.add_bool if isinstance(value, bool) else writer.add_uint32)(f"{writer.arch}.{key}", value)

    base.prepare_metadata = prepare_more


def mend_bert() -> None:
    """The converter drops the pooler that a BERT reranker's classifier reads, and knows only BERT's own tokenizer."""
    bert = importlib.import_module("conversion.bert").BertModel
    index, set_vocab = bert.index_tensors, bert.set_vocab

    def index_with_pooler(model: Any, **options: object) -> Any:  # noqa: ANN401
        """Under the names that RoBERTa has for the same two layers."""
        if model.hparams.get("architectures") == ["BertForSequenceClassification"]:
            keep = model.filter_tensors

            def rename(item: tuple[str, object]) -> object:
                name = item[0].replace("classifier.", "classifier.out_proj.")
                return keep((name.replace("bert.pooler.", "classifier."), item[1]))

            model.filter_tensors = rename
        return index(model, **options)

    def set_any_vocab(model: Any) -> None:  # noqa: ANN401
        path = model.dir_model / "tokenizer.json"
        is_unigram = path.exists() and json.loads(path.read_bytes())["model"].get("type") == "Unigram"
        (bert._xlmroberta_set_vocab if is_unigram else set_vocab)(model)

    bert.index_tensors, bert.set_vocab = index_with_pooler, set_any_vocab


def main() -> None:
    converter = Path(sys.argv.pop(1))
    sys.path.insert(0, str(converter))
    os.environ.pop("NO_LOCAL_GGUF", None)
    try:
        distrust_remote_code()
        if (embedding := Path("embedding.json")).exists():
            sys.path.insert(1, str(converter / "gguf-py"))
            add_settings(json.loads(embedding.read_bytes()))
            mend_bert()
        runpy.run_path(str(converter / "convert_hf_to_gguf.py"), run_name="__main__")
    except Exception as error:  # on one line, which is the last
        sys.exit(f"\nthe converter raised {type(error).__name__} ({' '.join(str(error).split())})")


if __name__ == "__main__":
    main()
