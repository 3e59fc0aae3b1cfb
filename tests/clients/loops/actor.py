"""A checkpoint that plays a script, since no model small enough for a test can follow an agent's prompt.

Its one layer does nothing, and its output head maps each token to the next of a line. Its template is strict about
system turns, and ends the prompt with the cue of the first line whose words are in the last message. So the agent's
requests go through all of Baton, and the last line is said only if the tool's result has reached the prompt.
"""

import array
import json
import shutil
import socket
import struct
import tempfile
from pathlib import Path

from servers import FIXTURES, FOLDER, KEY, MODEL, Server, serve

WIDTH, END, FIRST_FREE = 64, 2, 263
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}
  {%- if message.role == "system" and not loop.first %}{{ raise_exception("a system turn must come first") }}{% endif %}
  {{- "<s>" + message.role + " " + message.content }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>
{%- endfor %}
{%- for words, cue in CUES if words in messages[-1].content %}
  {%- if loop.first %}{{ cue }}{% endif %}
{%- endfor %}"""


def call(name: str, **arguments: object) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def weights(successors: dict[int, int], vocab: int) -> bytes:
    """Each token with a successor has a dimension of its own. Any other is followed by the end token."""
    embedding, head = (array.array("f", bytes(4 * vocab * WIDTH)) for _ in range(2))
    dimensions = {token: dimension for dimension, token in enumerate(successors, start=1)}
    for token in range(vocab):
        embedding[token * WIDTH + dimensions.get(token, 0)] = 1
        head[successors.get(token, END) * WIDTH + dimensions.get(token, 0)] = 10
    tensors = {
        "model.embed_tokens": ([vocab, WIDTH], embedding.tobytes()),
        "lm_head": ([vocab, WIDTH], head.tobytes()),
        "model.norm": ([WIDTH], array.array("f", [1] * WIDTH).tobytes()),
    }
    narrow = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
    shapes = dict.fromkeys(narrow, (16, WIDTH)) | dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], (WIDTH, 16))
    tensors |= {f"model.layers.0.{name}": (shape, bytes(4 * 16 * WIDTH)) for name, shape in shapes.items()}
    for name in ["input_layernorm", "post_attention_layernorm"]:
        tensors[f"model.layers.0.{name}"] = ([WIDTH], bytes(4 * WIDTH))
    header, end = {}, 0
    for name, (shape, data) in tensors.items():
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + len(data)]}
    text = json.dumps(header).encode()
    return b"".join([struct.pack("<Q", len(text)), text, *(data for _, data in tensors.values())])


def actor(script: dict[str, str], name: str = MODEL) -> Server:
    """The script has a line for each cue."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "agents run only through test_agents.py"
    folder, source = Path(tempfile.mkdtemp(dir=FOLDER)), FIXTURES / "tiny" / "llama"
    ids: dict[str, int] = {}
    successors, cues = {}, {words: f"<cue{index}>" for index, words in enumerate(script)}
    for words, line in script.items():
        # In two tokens, so that it is streamed in pieces.
        texts = [cues[words], line[: len(line) * 2 // 3], line[len(line) * 2 // 3 :]]
        cue, start, rest = (ids.setdefault(text, FIRST_FREE + len(ids)) for text in texts)
        assert start not in successors, "two lines begin alike"
        successors |= {cue: start, start: rest}
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    plain = tokenizer["added_tokens"][0] | {"special": False}
    tokenizer["added_tokens"] += [plain | {"id": token, "content": text} for text, token in ids.items()]
    vocab = FIRST_FREE + len(ids)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": vocab, "hidden_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "head_dim": 16, "intermediate_size": 16}
    config |= {"max_position_embeddings": 1 << 16, "eos_token_id": END, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("CUES", json.dumps(list(cues.items()))))
    (folder / "model.safetensors").write_bytes(weights(successors, vocab))
    shutil.copy(source / "tokenizer_config.json", folder)
    return serve(folder, "--api-key", KEY, stages=1, name=name)
