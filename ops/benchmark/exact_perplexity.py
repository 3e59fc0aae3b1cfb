"""The perplexity that `gguf_accuracy.py` measures, computed by transformers in F32 from the dequantised weights.

pip install torch transformers gguf accelerate && python3 ops/benchmark/exact_perplexity.py TOKENIZER_JSON TEXT FILE...
"""

import argparse
import math
from pathlib import Path

import torch
from gguf_accuracy import CHUNK_TOKENS, CHUNKS, read_prose
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tokenizer")
    parser.add_argument("text", type=read_prose)
    parser.add_argument("files", type=Path, nargs="+")
    args = parser.parse_args()
    tokens = Tokenizer.from_file(args.tokenizer).encode(args.text).ids
    chunks, half = torch.tensor(tokens[: CHUNKS * CHUNK_TOKENS]).view(CHUNKS, -1), CHUNK_TOKENS // 2
    for file in args.files:
        model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
        with torch.no_grad():
            logits = model(chunks, logits_to_keep=half).logits[:, :-1]
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), chunks[:, half + 1 :].flatten())
        print(f"{file.name}: {math.exp(loss):.3f}", flush=True)


if __name__ == "__main__":
    main()
