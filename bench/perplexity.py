"""The perplexity in llama.cpp of a 4-bit SmolLM2 that primnorm wrote, and of llama.cpp's own.

llama-quantize chooses each tensor's format, and primnorm writes the same ones. The text is the
language reference that comes with Python. llama.cpp's programs must be on the PATH.
"""

from __future__ import annotations

import json
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics

import gguf

import primnorm.gguf
from bench.cli import new_parser
from bench.formulas import Array
from bench.models import hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tensors() -> dict[str, Array]:
    """By llama.cpp's names, and with the pairs of its rotary embedding side by side."""
    config = hub.read_json(NAME, "config.json")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head, renamed = config["hidden_size"] // config["num_attention_heads"], {}
    for name, w in hub.read_weights(NAME).items():
        if "q_proj" in name or "k_proj" in name:
            w = w.reshape(-1, 2, head // 2, w.shape[1]).swapaxes(1, 2).reshape(w.shape)
        renamed[str(names.get_name(name, try_suffixes=[".weight"]))] = w
    return renamed


def write(
    path: Path, weights: Mapping[str, Array], qtypes: Mapping[str, gguf.GGMLQuantizationType]
) -> None:
    config, writer = hub.read_json(NAME, "config.json"), gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokenizer = json.loads(hub.read_text(NAME, "tokenizer.json"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    for name, w in weights.items():
        writer.add_tensor(name, primnorm.gguf.quantize(w, qtypes[name]), raw_dtype=qtypes[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(*command: object) -> str:
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", check=True
    )
    return done.stdout + done.stderr


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("mixes", nargs="*", default=["Q4_K_M", "IQ4_XS"], help="llama-quantize's")
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens")
    args, weights, kinds = parser.parse_args(), tensors(), gguf.GGMLQuantizationType
    with tempfile.TemporaryDirectory() as folder:
        text, exact, theirs, ours = (Path(folder, name) for name in ("text", "a", "b", "c"))
        text.write_text("\n".join(topics.values()), encoding="utf-8")

        def perplexity(model: Path) -> float:
            output = run(
                "llama-perplexity", "-m", model, "-f", text, "--chunks", args.chunks, "-b", 512
            )
            return float(re.findall(r"PPL = ([\d.]+)", output)[-1])

        write(
            exact, weights, {n: kinds.F32 if w.ndim == 1 else kinds.F16 for n, w in weights.items()}
        )
        print(f"F16: {perplexity(exact):.3f}", flush=True)
        for mix in args.mixes:
            run("llama-quantize", exact, theirs, mix)
            write(ours, weights, {t.name: t.tensor_type for t in gguf.GGUFReader(theirs).tensors})
            own, other = perplexity(ours), perplexity(theirs)
            print(
                f"{mix}: primnorm {own:.3f}, llama.cpp {other:.3f}; {own / other - 1:+.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
