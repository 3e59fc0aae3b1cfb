"""Compares Baton with llama.cpp on the same GGUF files: the tokens of varied texts, and perplexity.

    python3 ops/benchmark/gguf_accuracy.py PEER_BINARIES TEXT FILE...

It prints a Markdown table, and fails if any token differs or a perplexity is more than 1% off.
"""

import argparse
import math
import random
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from servers import HERE, Server

ROOT = HERE.parents[1]
CHUNK_TOKENS, CHUNKS = 512, 8
PIECES = [
    *"Hello world it's WE'LL don't naïve e\u0301 Straße 3.14159 1234567 ½ ٣٤ ² ?! ... -- <b> \\n {} $5 _x".split(),
    *"日本語のテキスト 한국어 Привет مرحبا नमस्ते ไทย 🦀 👩‍👩‍👧 🇫🇷 <|im_start|> <|im_end|> <|im_ <s>".split(),
    *[" ", " ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", " \n ", "\u00a0", "\u3000", "\u200b"],
]


def texts() -> list[str]:
    """Prose, code, and seeded jumbles of whatever tokenizers trip on."""
    files = [ROOT / name for name in ("README.md", "LICENSE-MIT", "wire/src/step.rs", "ops/benchmark/compare.py")]
    chance = random.Random(0)
    jumbles = ["".join(chance.choices(PIECES, k=chance.randint(1, 12))) for _ in range(1000)]
    return [paragraph for file in files for paragraph in file.read_text().split("\n\n")] + jumbles


def read_prose(file: str) -> str:
    """More than enough for the chunks."""
    return Path(file).read_text()[: 10 * CHUNKS * CHUNK_TOKENS]


def our_perplexity(server: Server, text: str) -> float:
    """As llama.cpp scores it: in separate chunks, and only the second half of each."""
    tokens, scores = server.post("/tokenize", {"prompt": text})["tokens"], []
    for start in range(0, CHUNKS * CHUNK_TOKENS, CHUNK_TOKENS):
        request = {"prompt": tokens[start : start + CHUNK_TOKENS], "echo": True, "logprobs": 0, "max_tokens": 1}
        logprobs = server.post("/v1/completions", request)["choices"][0]["logprobs"]["token_logprobs"]
        scores += logprobs[CHUNK_TOKENS // 2 + 1 : CHUNK_TOKENS]
    return math.exp(-sum(scores) / len(scores))


def their_perplexity(peer: Path, model: Path, text: str) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        flags = f"--ctx-size {CHUNK_TOKENS} --chunks {CHUNKS} --no-escape --file {file.name}".split()
        output = subprocess.run([peer / "llama-perplexity", "--model", model, *flags], capture_output=True, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", output.stdout + output.stderr)[0])


def compare(baton: Path, peer: Path, model: Path, prose: str) -> bool:
    with ExitStack() as stack:
        ours, theirs = Server(stack), Server(stack)
        ours.spawn(baton, "serve", model, "--port", ours.port, "--stages", 2, "--device", "cpu")
        theirs.spawn(peer / "llama-server", "--model", model, "--host", "127.0.0.1", "--port", theirs.port, "-c", 512)
        ours.wait_until_ready()
        theirs.wait_until_ready()
        different = [
            text
            for text in texts()
            if ours.post("/tokenize", {"prompt": text})["tokens"]
            != theirs.post("/tokenize", {"content": text, "add_special": True})["tokens"]
        ]
        got = our_perplexity(ours, prose)
    want = their_perplexity(peer, model, prose)
    same = f"{len(texts()) - len(different)} of {len(texts())}"
    print(f"| {model.name} | {same} | {got:.3f} | {want:.3f} | {got / want - 1:+.2%} |", flush=True)
    for text in different[:5]:
        print(f"other tokens for {text!r}", file=sys.stderr)
    return not different and abs(got / want - 1) <= 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", type=Path, help="the folder with llama-server and llama-perplexity")
    parser.add_argument("text", type=read_prose, help="a file of prose, of 4,096 tokens or more")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--baton", type=Path, default=ROOT / "target/release/baton")
    args = parser.parse_args()
    print("| File | Texts with the same tokens | Perplexity | llama.cpp's | Difference |\n" + "| --- " * 5 + "|")
    agreed = [compare(args.baton, args.peer, model, args.text) for model in args.files]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
