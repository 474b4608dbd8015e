"""python child.py CONVERTER ARGUMENT...: runs the converter in that folder, and never a model's own code.

It imports nothing of edgespec, because the converter needs its own version of the gguf package.
"""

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


def main() -> None:
    converter = Path(sys.argv.pop(1))
    sys.path.insert(0, str(converter))
    os.environ.pop("NO_LOCAL_GGUF", None)
    try:
        distrust_remote_code()
        runpy.run_path(str(converter / "convert_hf_to_gguf.py"), run_name="__main__")
    except Exception as error:  # on one line, which is the last
        sys.exit(f"\nthe converter raised {type(error).__name__} ({' '.join(str(error).split())})")


if __name__ == "__main__":
    main()
