"""A generated tokenizer, in which every token's text is its own, so that a reply's names give back the ids."""

import json
import random
from pathlib import Path

SPECIAL = ["<|im_start|>", "<|im_end|>"]
CHARACTERS = ["\n", *map(chr, range(32, 127))]
NAMED = {text: token for token, text in enumerate(SPECIAL + CHARACTERS)}
TEMPLATE = """{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def token_id(text: str) -> int:
    """The text of every token after the named ones is a space and its id."""
    return NAMED[text] if text in NAMED else int(text)


def random_prompt(vocab: int, length: int, seed: int = 0) -> list[int]:
    return random.Random(f"{length} {seed}").choices(range(len(SPECIAL), vocab), k=length)


def write_tokenizer(folder: Path, vocab: int) -> None:
    pieces = {text.replace(" ", "Ġ").replace("\n", "Ċ"): token for text, token in NAMED.items()}
    pieces |= {f"Ġ{token}": token for token in range(len(NAMED), vocab)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": NAMED[text], "content": text, **options} for text in SPECIAL],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": pieces, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": SPECIAL[1], "chat_template": TEMPLATE}))
