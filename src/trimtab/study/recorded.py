"""The keys that a study may have if its activations were recorded, since it then has no language model to run."""

from trimtab.core.spec import Spec

_OF_THE_STUDY = {"model", "data", "recording", "probe", "erase", "contracts"}
_ABOUT_THE_STUDY = {"name", "description", "seed", "relative_to"}
_NEED_A_LANGUAGE_MODEL = {"probe": ("transfer", "ccs", "structure"), "erase": ("continuations", "scrub")}


def refuse_keys_for_text(study: Spec) -> None:
    """Raise ValueError for a key that a study with a `recording` would have to ignore."""
    given = sorted(key for key in study.model_fields_set - _OF_THE_STUDY - _ABOUT_THE_STUDY if getattr(study, key))
    for name, keys in _NEED_A_LANGUAGE_MODEL.items():
        if section := getattr(study, name):
            given += [f"{name}.{key}" for key in keys if key in section.model_fields_set and getattr(section, key)]
    if given:
        raise ValueError(f"`{given[0]}` needs a language model, so it cannot go with recorded activations")
