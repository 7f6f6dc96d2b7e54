"""Which runtimes read each thing that an export can add to a model.

An export that only changes the values of a model's matrices is read wherever the original model is. Anything more is a
`Requirement`, and a runtime counts as meeting it only for the families listed here. The lists come from the source of
vLLM 0.36 and of llama.cpp's converters and model loaders.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

Runtime = Literal["transformers", "vllm", "llama.cpp"]
RUNTIMES: tuple[Runtime, ...] = get_args(Runtime)


@dataclass(frozen=True, eq=False)
class Requirement:
    """Something that a runtime must read, or else it runs another model than the one that was evaluated."""

    description: str
    vllm: Collection[str] = ()
    """The values of `model_type` for which vLLM reads it."""
    llama_cpp: Collection[str] = ()
    transformers: bool = True
    vllm_option: str | None = None
    """What vLLM must be started with."""

    def is_met_by(self, runtime: Runtime, model_type: str) -> bool:
        if runtime == "transformers":
            return self.transformers
        return model_type in (self.vllm if runtime == "vllm" else self.llama_cpp)


_LLAMA_LIKE = {"granite", "llama", "phi3", "qwen2", "qwen3", "smollm3"}
_MISTRAL = {"ministral3", "mistral"}
_OLMO = {"olmo2", "olmo3"}
_GEMMA_3 = {"gemma3", "gemma3_text"}
_QWEN_3_5 = {"qwen3_5", "qwen3_5_text"}
_EXPERTS = {"gpt_oss", "mixtral", "qwen2_moe", "qwen3_moe"}
_LARGE_EXPERTS = {"deepseek_v3", "llama4", "llama4_text", "qwen3_5_moe", "qwen3_5_moe_text"}
_ALWAYS_BIASED = {"gpt2", "gpt_neox", "gpt_oss", "phi"}

_DENSE = _LLAMA_LIKE | _MISTRAL | _OLMO | _GEMMA_3 | _QWEN_3_5 | {"glm4", "mistral3"}
_ALWAYS_TIED = {"cohere2", "gemma2"}
"""Both runtimes use these families' embedding as their output head, whatever the files hold."""

OWN_HEAD = Requirement(
    "an output head that is no longer tied to the embedding",
    vllm=_DENSE | _EXPERTS | _ALWAYS_BIASED,
    llama_cpp=_DENSE | _EXPERTS | _ALWAYS_BIASED,
)
ATTENTION_BIAS = Requirement(
    "a bias on the attention's output",
    vllm=_ALWAYS_BIASED | _GEMMA_3 | {"gemma2", "granite", "llama"},
    llama_cpp=_ALWAYS_BIASED | {"granite", "llama"},
)
MLP_BIAS = Requirement(
    "a bias on the MLP's output",
    vllm=_ALWAYS_BIASED | {"granite", "llama"},
    llama_cpp=_ALWAYS_BIASED | {"granite", "llama"},
)
BLOCK_ADAPTER = Requirement(
    "an adapter on this family's blocks",
    vllm=_DENSE | _ALWAYS_TIED,
    llama_cpp=(_DENSE | _ALWAYS_TIED) - {"glm4"},
)
EMBEDDING_ADAPTER = Requirement(
    "an adapter on the embedding",
    vllm=_LLAMA_LIKE | _OLMO | {"qwen3_5_text"},
    llama_cpp=_DENSE - {"glm4"},
    vllm_option="--enable-lora-embedding-modules",
)
# peft would merge this into the output head too, and llama.cpp applies it to the head and stops.
TIED_EMBEDDING_ADAPTER = Requirement(
    "an adapter on an embedding that is tied to the output head",
    vllm=EMBEDDING_ADAPTER.vllm,
    transformers=False,
    vllm_option=EMBEDDING_ADAPTER.vllm_option,
)
WHOLE_EMBEDDING = Requirement("an adapter that holds the model's tied embedding whole")
CONTROL_VECTOR = Requirement(
    "a control vector for this family",
    llama_cpp=_DENSE | _ALWAYS_TIED | _EXPERTS | _ALWAYS_BIASED | _LARGE_EXPERTS,
)
