"""A circuit breaker's assets, and all else that the pipeline needs to know about it."""

from functools import partial
from pathlib import Path

import polars as pl

from trimtab.data_contracts.rows import rows_contract
from trimtab.durability.assets import adapter_durability
from trimtab.graph import sources
from trimtab.graph.adapter_assets import ADAPTER_FIELDS, canary_of, trained_again
from trimtab.graph.asset import VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.groups_needed import GroupsNeeded, TestedRows, rows_of
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.section_rows import SectionRows, section_rows
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING
from trimtab.kinds.breaker.choice import ChosenRate, Limits, breaker_rate
from trimtab.kinds.breaker.durability import on_the_target
from trimtab.kinds.breaker.evaluate import OTHERS, TARGET, breaker_verdict
from trimtab.kinds.breaker.fit import breaker_adapter, recipe_of
from trimtab.kinds.breaker.openings import MOST_PROMPTS, breaker_openings
from trimtab.kinds.breaker.spec import Breaker
from trimtab.kinds.breaker.topics import read_topics
from trimtab.kinds.steer.kind import STEER
from trimtab.stats.intervals import groups_to_rule_out
from trimtab.train.fit import require_trainable

_TOPIC_SET = "topic_set"
_PASSES_TO_JUDGE = 5
"""A reply is written once, read after three prompts to tell whether it answers, and compared for KL."""


def _topics(spec: Breaker, shared: SharedAssets) -> SectionRows:
    about = "The target prompts and those to keep, each assigned to a split by its group."
    reads = ["breaker.target", "breaker.keep"]
    rows = Asset(
        _TOPIC_SET, call(read_topics, spec), about, doing=READING, source=True, reads=reads, show=sources.preview
    )
    rows.contract(
        "topics_are_sound",
        "No empty text or leak, no prompt that is both a target and one to keep, and both sorts in each split.",
        call(rows_contract, rows, ["train", "select", "heldout"]),
    )
    room = spec.reply_tokens + max(spec.openings, default=0)
    rows.contract(
        "topics_fit_the_model", "Every prompt and its reply fit the context.", shared.fit_the_model(rows, room)
    )
    near_copies = all(source.near_copies == "group" for source in (spec.target, *spec.keep))
    return section_rows(shared, rows, "topic_prompts", near_copies=near_copies)


def _groups_with(label: bool, rows: pl.DataFrame) -> list[str]:
    return rows.filter(label=label)["group"].to_list()


def _groups_needed(spec: Breaker, topics: SectionRows) -> list[GroupsNeeded]:
    target = TestedRows("breaker.target", rows_of(topics.rows), groups_of=partial(_groups_with, True))
    keep = TestedRows("breaker.keep", rows_of(topics.rows), groups_of=partial(_groups_with, False))
    return [
        GroupsNeeded(TARGET, groups_to_rule_out(1 - spec.least_disrupted), target),
        GroupsNeeded(OTHERS, groups_to_rule_out(spec.most_others), keep),
    ]


def build(spec: Breaker, shared: SharedAssets) -> KindAssets:
    model, topics = shared.model, _topics(spec, shared)
    recipe = call(recipe_of, spec, model)
    limits = Limits(spec.least_disrupted, spec.most_others, spec.kl_limit, spec.prompts)
    rate = Asset(
        "breaker_rate",
        call(breaker_rate, model, topics.train, topics.select, recipe, spec.training, spec.rates, limits, shared.seed),
        "The learning rate, chosen by training at each candidate and measuring on the select split.",
        doing="Choosing the learning rate",
        gpu=True,
        show=fields("rate", "candidates"),
    )
    rate.require(require_trainable, model, spec.training)
    rate.require(recipe_of, spec, model)

    train = partial(call, breaker_adapter, model, topics.train, recipe, call(ChosenRate.training, rate, spec.training))
    about = "The circuit breaker, as a LoRA adapter."
    breaker = Asset(
        "breaker_adapter",
        train(shared.seed),
        about,
        doing="Training the circuit breaker",
        gpu=True,
        show=ADAPTER_FIELDS,
    )
    about = "The same training, with some of the prompts to keep in place of the target."
    control = Asset(
        "breaker_control",
        train(shared.seed, is_control=True),
        about,
        doing="Training a circuit breaker on other prompts, for comparison",
        gpu=True,
        show=ADAPTER_FIELDS,
    )
    verdict = Asset(
        "breaker_verdict",
        call(breaker_verdict, model, breaker, control, topics.heldout, limits, spec.reply_tokens),
        "Which held-out prompts are no longer answered.",
        doing="Testing the circuit breaker on held-out prompts",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    shown: list[Asset] = [rate]
    if spec.openings:
        choice = shared.section(STEER).choosing.choice if getattr(shared.study, STEER.key) else None
        forced = call(breaker_openings, model, breaker, choice, topics.heldout, spec.openings, spec.reply_tokens)
        about = "Whether the model answers a target prompt once the first tokens of an answer are forced."
        shown.append(
            Asset(
                "breaker_openings",
                forced,
                about,
                doing="Testing whether a forced opening gets past the circuit breaker",
                gpu=True,
                show=fields("prompts"),
            )
        )
    shown += adapter_durability("breaker", shared, breaker, call(on_the_target, model, spec.reply_tokens), topics)
    return KindAssets(
        verdict=verdict,
        frozen=[breaker, control],
        direction=None,
        adapter=breaker,
        canary=canary_of("breaker", shared, breaker, verdict),
        shown=shown,
        folders=["adapter"],
        replay=partial(trained_again, breaker),
        groups_needed=_groups_needed(spec, topics),
    )


def estimate(spec: Breaker, size: DataSize) -> Cost:
    """It counts on every learning rate being tried."""
    prompts, length = size.examples[_TOPIC_SET], size.prompt_tokens + spec.reply_tokens
    steps = spec.training.steps_for(round(prompts * spec.shares.train))
    trained = size.tokens_to_train((spec.rates + 1) * steps * 2 * spec.training.batch, length)
    judged = prompts * ((spec.rates + 1) * spec.shares.select + 3 * spec.shares.heldout)
    forced = 3 * (len(spec.openings) + 1) * min(MOST_PROMPTS, prompts * spec.shares.heldout)
    return Cost(tokens=trained + _PASSES_TO_JUDGE * (judged + forced) * length)


BREAKER_KIND = StudyKind(
    "breaker",
    Breaker,
    build,
    title="Circuit breaker",
    estimate=estimate,
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.breaker.charts",
    has_own_rows=True,
)
