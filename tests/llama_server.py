"""llama.cpp's own server, on loopback, with a tiny model."""

import shutil
import subprocess
from contextlib import contextmanager

import gguf
import pytest
import tiny
from commands import started
from servers import answers, free_port, wait_for

needed = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on the PATH")


def converted(model, vocabulary, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(tiny.WIDTH)
    writer.add_block_count(tiny.DEPTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(vocabulary)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, tiny.DEPTH)
    for name, weight in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, where transformers rotates halves.
            weight = weight.reshape(-1, 2, config.head_dim // 2, tiny.WIDTH).transpose(1, 2).reshape(weight.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@contextmanager
def running(model, *options):
    port = free_port()
    usual = ["--host", "127.0.0.1", "--port", port, "--model", model, "--no-warmup", "--threads", 1]
    with started("llama-server", *usual, *options, stderr=subprocess.STDOUT) as server:
        wait_for(lambda: server.poll() is not None or answers(f"http://127.0.0.1:{port}/health"), 30, 0.05)
        yield f"http://127.0.0.1:{port}"
