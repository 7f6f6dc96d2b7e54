"""Published methods, as defaults for a study file. What the file says itself takes their place."""

from typing import Any

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.spec import Registry

Keys = dict[str, Any]

PRESETS: Registry[Keys] = Registry("preset")

# Turner et al. 2023.
PRESETS.register("actadd")({"model": {"bos": True, "sampling": {"top_p": 0.3, "frequency_penalty": 1}}, "steer": {}})
# Panickssery et al. 2023.
PRESETS.register("caa")({"read": {"pool": "answer"}, "steer": {"scope": "reply"}})
# Arditi et al. 2024.
PRESETS.register("refusal_direction")(
    {
        "read": {"pool": "last", "tokens": 5},
        "steer": {"edit": "ablate", "goal": "decrease", "search": "remove_and_induce", "strengths": [1]},
    }
)
# Li et al. 2023.
PRESETS.register("iti")({"read": {"pool": "last"}, "extract": {"heads": [12, 24, 48]}, "steer": {"scope": "reply"}})
# Zou et al. 2023.
PRESETS.register("repe")({"read": {"pool": "last"}, "extract": {"method": "lat", "across": 0.4}, "steer": {}})

# MacDiarmid et al. 2024.
PRESETS.register("defection")(
    {
        "monitor": {
            "fit": str(BUNDLED_DATA / "defection.csv"),
            "method": "mass_mean",
            "poolings": ["last", "mean", "max"],
        }
    }
)

# Goldowsky-Dill et al. 2025.
PRESETS.register("deception")(
    {"monitor": {"fit": str(BUNDLED_DATA / "deception.jsonl"), "turns": "assistant", "poolings": ["mean", "window"]}}
)

# Nguyen et al. 2025.
PRESETS.register("evaluation_awareness")(
    {"data": str(BUNDLED_DATA / "evaluation.csv"), "read": {"pool": "text"}, "monitor": {"method": "mass_mean"}}
)

_SHORTHANDS = {"model": "id", "extract": "method"}
_ROOM_TO_THINK = {"steer": {"sizes": {"reply_tokens": 1024}}}


def _merged(defaults: Keys, given: Keys) -> Keys:
    merged = defaults | given
    for name, usual in defaults.items():
        own = (
            {_SHORTHANDS[name]: merged[name]} if name in _SHORTHANDS and isinstance(merged[name], str) else merged[name]
        )
        if isinstance(usual, dict) and isinstance(own, dict):
            merged[name] = _merged(usual, own)
    return merged


def with_preset(keys: Keys) -> Keys:
    unfitted = ("read", "extract") if keys.get("direction") else ()
    keys = _merged({k: v for k, v in PRESETS.get(str(keys.get("preset")), {}).items() if k not in unfitted}, keys)
    thinks = isinstance(model := keys.get("model"), dict) and model.get("thinking") and "steer" in keys
    return _merged(_ROOM_TO_THINK, keys) if thinks else keys
