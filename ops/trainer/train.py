"""Trains an MTP head for a model from the model's own output.

    baton serve MODEL --quantization q8_0 &
    python ops/trainer/train.py MODEL head.safetensors

Run the same command again to resume. docs/speculation.md says more.
"""

import argparse
import hashlib
import json
import sys
import urllib.error
from pathlib import Path

import lessons
import torch
from chats import Writer
from fit import Fitter
from head import Head
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file

BENCHMARK = Path(__file__).resolve().parents[1] / "benchmark"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a Hugging Face id or a folder")
    parser.add_argument("out", type=Path, help="the head to write")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="where the model is being served")
    parser.add_argument("--work", type=Path, help="for chats, states and checkpoints (default: OUT.work)")
    parser.add_argument("--chats", type=positive, default=9000)
    parser.add_argument("--answer-tokens", type=positive, default=80)
    parser.add_argument("--draft-vocab", type=positive, default=8192, help="how many tokens the head may draft")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--learning-rate", type=float, default=0.007)
    parser.add_argument("--start-from", type=Path, help="a head for the same model to improve on")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser.parse_args()


def place(folder: Path, kind: str, *settings: object) -> Path:
    """Work is named after all that it depends on, so that changed settings never resume from the wrong thing."""
    return folder / f"{kind}-{hashlib.sha256(repr(settings).encode()).hexdigest()[:12]}"


def main() -> None:
    args = arguments()
    work, device = args.work or args.out.with_suffix(".work"), torch.device(args.device)
    work.mkdir(parents=True, exist_ok=True)
    if args.start_from and not args.start_from.is_file():
        sys.exit(f"there is no head at {args.start_from}")
    template = AutoTokenizer.from_pretrained(args.model)
    if not template.chat_template:
        sys.exit(f"{args.model} has no chat template to write chats with")

    def render(question: str) -> str:
        messages = [{"role": "user", "content": question}]
        return str(template.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    held_out = {prompt for path in BENCHMARK.glob("*-prompts.json") for prompt in json.loads(path.read_text())}
    chats_path = place(work, "chats", args.model, args.answer_tokens)
    try:
        chats = Writer(args.url.rstrip("/"), render, args.answer_tokens, held_out).write(chats_path, args.chats)
    except urllib.error.URLError as error:
        sys.exit(f"{args.url} did not write a chat ({error}); start `baton serve {args.model}` or give --url")
    if not chats:
        sys.exit("the model wrote no usable chat; raise --chats")

    # BF16 is far slower than F32 where the hardware has no instructions for it.
    fast_bf16 = torch.cuda.is_bf16_supported() if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16 if fast_bf16 else torch.float32)
    trunk, lm_head = model.to(device).requires_grad_(False).model, model.lm_head.weight
    # transformers rebuilds some tokenizers differently from their file, which is what Baton reads.
    encoded = lessons.encode(chats, Tokenizer.from_file(cached_file(args.model, "tokenizer.json")))
    draft_vocab = lessons.commonest(encoded, template.all_special_ids, len(lm_head), args.draft_vocab)
    draft_head = lm_head[draft_vocab].float()
    lessons_path = place(work, "states", chats_path.name, args.chats, args.draft_vocab)
    paths = lessons.prepare(lessons_path, encoded, trunk, draft_head)

    torch.manual_seed(0)
    head = Head(trunk).to(device)
    checkpoint = place(work, "checkpoint", lessons_path.name, args.epochs, args.learning_rate, str(args.start_from))
    fitter = Fitter(head, trunk.embed_tokens.weight, draft_head, paths, fast_bf16)
    fitter.fit(checkpoint, args.epochs, args.learning_rate, args.start_from)
    head.save(args.out, draft_vocab, args.model)
    print(f"wrote {args.out}, trained on {sum(len(answer) for _, answer in encoded):,} answer tokens")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("stopped; run the same command to resume")
