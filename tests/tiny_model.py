"""A real Llama model of a few kilobytes, and a hub on loopback that serves it."""

import contextlib
import hashlib
import json
import math
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

WIDTH = 32
REPO = "tiny/llama"
_END, _REPLY, _VOCABULARY = 256, 257, 258
_COMMIT = "c0" * 20


ECHO = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def model_files(context=256, reply="", template=ECHO):
    """The model says `reply`, or without one "a" for ever."""
    # The alphabet of a byte-level tokenizer: printable bytes are themselves, and the rest follow U+00FF.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    others = [code for code in range(256) if code not in printable]
    spelling = dict(zip(printable + others, tokens, strict=True))
    added = [{"id": _END, "content": "</s>", "special": True}]
    if reply.startswith("<tool_call>"):  # Qwen's and Granite's tokenizers have this tag as an added token.
        added += [{"id": _REPLY, "content": reply, "special": False}]
        tokens += ["</s>", reply]
    else:
        tokens += ["</s>", "".join(spelling[byte] for byte in reply.encode()) or "unused"]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    documents = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_act": "silu",
            "hidden_size": WIDTH,
            "intermediate_size": WIDTH,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "max_position_embeddings": context,
            "rms_norm_eps": 1e-5,
            "rope_theta": 10000,
            "vocab_size": _VOCABULARY,
        },
        "tokenizer.json": {
            "added_tokens": [token | flags for token in added],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": []},
        },
        "tokenizer_config.json": {
            "eos_token": "</s>",
            "chat_template": template,
        },
    }
    files = {name: json.dumps(document).encode() for name, document in documents.items()}
    return files | {"model.safetensors": _weights(_REPLY if reply else tokens.index("a"))}


def _weights(favourite):
    """All zeros, but for a path from the reply to the end, and from every other token to the favourite."""
    layer = "model.layers.0"
    squares = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    tensors = {f"{layer}.{name}": ([WIDTH, WIDTH], [0.0] * WIDTH**2) for name in squares}
    for name in ("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"):
        tensors[name] = [WIDTH], [1.0] * WIDTH
    cells = [(token, column) for token in range(_VOCABULARY) for column in range(WIDTH)]
    shape = [_VOCABULARY, WIDTH]
    tensors["model.embed_tokens"] = shape, [float(column == (token == _REPLY)) for token, column in cells]
    tensors["lm_head"] = shape, [float(cell in ((favourite, 0), (_END, 1))) for cell in cells]
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        span = [len(data), len(data) + 4 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": span}
        data += struct.pack(f"<{len(values)}f", *values)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    return struct.pack("<Q", len(encoded)) + encoded + data


class Hub(ThreadingHTTPServer):
    """Speaks as much of Hugging Face's API as a download needs."""

    def __init__(self, files):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = files
        self.requests = []
        self.hold = None
        """A `Hold`, which stops the weights half way."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *raised):
        if self.hold:
            self.hold.release()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.requests.append(path)
        status, headers = 200, {"X-Repo-Commit": _COMMIT}
        if path.startswith(f"/api/models/{REPO}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(d), "oid": _oid(d)} for n, d in files.items()]
            body = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{REPO}"):
            body = json.dumps({"id": REPO, "sha": _COMMIT}).encode()
        elif path.startswith(f"/{REPO}/resolve/"):
            body = files[path.split("/", 5)[5]]
            headers["ETag"] = f'"{_oid(body)}"'
        else:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2])
                if (hold := self.server.hold) and path.endswith(".safetensors"):
                    hold.reached.set()
                    hold.released.wait()
                self.wfile.write(body[len(body) // 2 :])

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def _oid(data):
    return hashlib.sha1(data).hexdigest()
