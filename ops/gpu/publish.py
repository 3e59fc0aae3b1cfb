"""Writes a checkpoint in the layout that its family is published in, from the card and on several threads."""

import fcntl
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

import torch
from card import release_memory, torch_device
from job import Job
from shapes import Checkpoint, Config
from vocabulary import write_tokenizer
from weights import Weights

SHARD_BYTES = 256 << 20
BUFFER_BYTES = 32 << 20
MOST_WRITERS = 12
DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3"}
DEEPSEEK_HEAD_NAMES = {
    "mtp.pre_fc_norm_embedding.": "enorm.",
    "mtp.pre_fc_norm_hidden.": "hnorm.",
    "mtp.fc.": "eh_proj.",
    "mtp.norm.": "shared_head.norm.",
    "mtp.layers.0.": "",
}

# A model of transformers sets the default dtype of the whole process while it is built.
MAKING = threading.Lock()


def published_config(checkpoint: Checkpoint) -> Config:
    config = checkpoint.config | {"dtype": "bfloat16"}
    if checkpoint.family == "qwen3_5_text":
        return {"model_type": "qwen3_5", "tie_word_embeddings": False, "text_config": config}
    if checkpoint.fp8_block:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [checkpoint.fp8_block] * 2}
    return config


def published_name(checkpoint: Checkpoint, name: str) -> str:
    if checkpoint.family == "qwen3_5_text":
        return name.replace("model.", "model.language_model.")
    for ours, theirs in DEEPSEEK_HEAD_NAMES.items():
        name = name.replace(ours, f"model.layers.{checkpoint.layers}.{theirs}")
    return name


def entries(name: str, tensor: torch.Tensor, suffix: str) -> list[tuple[str, list[int]]]:
    """The names and shapes that a tensor's bytes are listed as, in order. Fused experts are listed one by one."""
    stem, last = name.rsplit(".", 1)
    kinds = {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.get(last)
    if kinds is None:
        return [(name + suffix, list(tensor.shape))]
    experts, rows, columns = tensor.shape
    names = (f"{stem}.{expert}.{kind}_proj.weight{suffix}" for expert in range(experts) for kind in kinds)
    return [(name, [rows // len(kinds), columns]) for name in names]


def write_bytes(file: BinaryIO, tensor: torch.Tensor, buffer: torch.Tensor) -> None:
    for piece in tensor.reshape(-1).view(torch.uint8).split(len(buffer)):
        file.write(buffer[: len(piece)].copy_(piece).numpy().data)


def write_shard(path: Path, weights: Weights, names: list[str]) -> list[str]:
    """Writes one safetensors file, and returns the names in it."""
    header, tensors, offset = {}, [], 0
    for name in names:
        stored = weights.stored(name)
        for suffix, tensor in (("", stored.tensor), ("_scale_inv", stored.scales)):
            if tensor is None:
                continue
            listed = entries(published_name(weights.checkpoint, name), tensor, suffix)
            size = tensor.nbytes // len(listed)
            for entry, shape in listed:
                header[entry] = {"dtype": DTYPES[tensor.dtype], "shape": shape, "data_offsets": [offset, offset + size]}
                offset += size
            tensors.append(tensor)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu", pin_memory=weights.device.type == "cuda")
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            write_bytes(file, tensor, buffer)
    return list(header)


def write_checkpoint(folder: Path, weights: Weights) -> None:
    shards, filled = [list[str]()], 0
    for name in weights.shapes:
        if filled >= SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += weights.stored_bytes(name)
    files = [f"model-{index + 1:05}-of-{len(shards):05}.safetensors" for index in range(len(shards))]
    with ThreadPoolExecutor(min(MOST_WRITERS, os.cpu_count() or 1)) as pool:
        written = pool.map(lambda file, names: write_shard(folder / file, weights, names), files, shards)
        write_tokenizer(folder, weights.checkpoint.vocab)
        index = {name: file for file, names in zip(files, written, strict=True) for name in names}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    (folder / "config.json").write_text(json.dumps(published_config(weights.checkpoint), indent=2))


def checkpoint_folder(job: Job, name: str, is_alone: bool = False) -> Path:
    """Makes the checkpoint, unless some part or an earlier run has. A part that is alone may evict others for it."""
    store, device = job.store, torch_device(job)
    with MAKING, store.lock_file(name).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        stamp = store.stamp(torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu", torch.__version__)
        if folder := store.find(name, stamp):
            return folder
        start, weights = time.monotonic(), Weights(job.size.checkpoints[name], device)
        size = sum(map(weights.stored_bytes, weights.shapes))
        folder = store.create(name, size, list(job.size.checkpoints) if is_alone else [])
        try:
            write_checkpoint(folder, weights)
        except BaseException:
            shutil.rmtree(folder)
            raise
        store.seal(folder, stamp)
        release_memory(device)
        job.record.put(f"checkpoints/{name}", {"gb": size / 1e9, "seconds": time.monotonic() - start})
        return folder
